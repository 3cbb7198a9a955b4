// Each function has its type's hash just before it, which every indirect call checks.
// flags: -fsanitize=kcfi
// shrink-refuses: image-only
// refusal: needs-objects
volatile int one = 1;
#define FUNCTION(name, type) __attribute__((noinline)) static type name(type x) { return x * 3 + one; }
FUNCTION(a, int) FUNCTION(b, unsigned) FUNCTION(c, int) FUNCTION(d, long) FUNCTION(e, unsigned long)
int (*volatile ints[])(int) = {a, c};
unsigned (*volatile natural)(unsigned) = b;
long (*volatile wide)(long) = d;
unsigned long (*volatile both)(unsigned long) = e;

int main(void) { return ints[0](1) + ints[1](1) + natural(1) + wide(1) + both(1) != 20; }
