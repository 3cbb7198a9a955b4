// Something for each pass of shrink. It exits with 0, or with the number of the check that failed.
#include <stdint.h>

#define APART __attribute__((noinline))
#define FOUR(step) step step step step

typedef struct { int count; } Object;
typedef uint64_t Mixer(uint64_t);

extern const int32_t relative_pointer;
int padded(void);
int released, tally[8];

// Large enough that folding them saves a page.
#define MIXER(name, factor) \
  APART static uint64_t name(uint64_t x) { FOUR(FOUR(FOUR(FOUR(x = (x ^ x >> 29) * factor;)))) return x; }
MIXER(taken_a, 5) MIXER(taken_b, 5) MIXER(different, 9)
MIXER(called_a, 5) MIXER(called_b, 5) MIXER(called_c, 5) MIXER(called_d, 5)
MIXER(called_e, 5) MIXER(called_f, 5) MIXER(called_g, 5) MIXER(called_h, 5)
Mixer *volatile mixers[] = {taken_a, taken_b};

// Two groups that are equal only if each other's callees are.
#define GROUP(ping, pong) \
  APART static int pong(int n); \
  APART static int ping(int n) { return n ? 3 * pong(n - 1) + 1 : 7; } \
  APART static int pong(int n) { return n ? 5 ^ ping(n - 1) : 2; }
GROUP(ping_a, pong_a) GROUP(ping_b, pong_b)

// Equal but for the address that they build.
APART static void count_first(void) { tally[0]++; }
APART static void count_second(void) { tally[1]++; }

APART void destroy(Object *object) { released += object->count + 1; }
#define RELEASE(place) { Object *object = place; if (--object->count == 0) destroy(object); }
APART void release_hot(Object **all) { FOUR(RELEASE(*all++)) }
APART void release_cold(Object **all) { FOUR(FOUR(RELEASE(*all--))) }

APART int choose(int which) {
  switch (which) {
  case 0: return tally[2] += 3;
  case 1: return tally[3] ^= 5;
  case 2: return tally[4] -= 7;
  case 3: return tally[5] |= 11;
  case 4: return released * 13;
  default: return -1;
  }
}

int pointed_at(void) { return 42; }

int main(int argc, char **argv) {
  (void)argv;
  uint64_t x = argc, mixed = mixers[0](x);
  if (mixers[0] == mixers[1] || mixers[1](x) != mixed || different(x) == mixed) return 1;
  if (called_a(x) + called_b(x) + called_c(x) + called_d(x) != 4 * mixed) return 2;
  if (called_e(x) + called_f(x) + called_g(x) + called_h(x) != 4 * mixed) return 3;
  if (ping_a(argc + 4) != ping_b(argc + 4)) return 4;
  count_first(), count_second(), count_second();
  if (tally[0] != 1 || tally[1] != 2) return 5;
  Object object = {20}, *all[16];
  for (int i = 0; i < 16; i++) all[i] = &object;
  release_hot(all), release_cold(all + 15);
  if (released != 1) return 6;
  int sum = 0;
  for (int i = 0; i < argc + 5; i++) sum += choose(i);
  if (sum != 3 + 5 - 7 + 11 + 13 - 1) return 7;
  int (*function)(void) = (int (*)(void))((uintptr_t)&relative_pointer + relative_pointer);
  return function == pointed_at && function() == 42 && padded() == 9 ? 0 : 8;
}
