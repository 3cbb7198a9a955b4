// Equal functions stay distinct however their addresses are taken: in code, in data, through the GOT,
// as members, as weak definitions and in thread-local data. Initialisers and handlers still run.
// link: -lc++ -fixup_chains -init_offsets
#define APART __attribute__((noinline))
#define BODY { return x * x * 3 + seed; }
volatile int seed = 1;
using Function = int(int);

APART static int in_code(int x) BODY
APART static int in_data(int x) BODY
APART static int in_thread(int x) BODY
APART static int only_called(int x) BODY
APART __attribute__((weak)) int weak(int x) BODY
APART __attribute__((visibility("hidden"))) int hidden(int x) BODY
template <int> APART int instance(int x) BODY

struct Shape {
  APART int left() { return seed + 2; }
  APART int right() { return seed + 2; }
  APART virtual int top() { return seed + 2; }
  APART virtual int bottom() { return seed + 2; }
} shape;
int (Shape::*volatile members[])() = {&Shape::left, &Shape::right, &Shape::top, &Shape::bottom};
Function *volatile stored = in_data;
thread_local Function *volatile local = in_thread;

int started;
__attribute__((constructor)) static void start_one() { started += seed; }
__attribute__((constructor)) static void start_two() { started += seed; }

struct Guard { ~Guard() { started += seed; } };
APART static void raise(int x) { if (x) throw x; }
template <class Caught> APART int attempt(int x) {
  try { Guard guard; raise(x); } catch (Caught) { return 1; } catch (...) { return 2; }
  return 0;
}

int main() {
  Function *volatile all[] = {in_code, stored, local, weak, hidden, instance<1>, instance<2>};
  for (int i = 0; i < 7; i++)
    for (int j = 0; j < 7; j++)
      if ((all[i] == all[j]) != (i == j) || all[i](j) != only_called(j)) return 1;
  for (int i = 0; i < 4; i++)
    if (members[i] == members[(i + 1) % 4] || (shape.*members[i])() != 3) return 2;
  if (all[1] != in_data || started != 2) return 3;
  return attempt<int>(seed) != 1 || attempt<long>(seed) != 2 || attempt<char>(seed) != 2 || started != 5;
}
