// Becomes the first of two archive members named part.o.
extern int replaceable;
static int counter[8];

// The same as in main.c, whose definition wins.
__attribute__((weak, noinline)) int shared(int x) { return x * 3 + replaceable; }
__attribute__((noinline)) static int helper(int x) { return counter[x & 7] += 2; }

// A linker may fold these two into one.
__attribute__((noinline)) int twin_a(int x) { return x * x + 77; }
__attribute__((noinline)) int twin_b(int x) { return x * x + 77; }

const char *greeting(void) { return "hello"; }
int first(int x) { return helper(x) + shared(x); }
