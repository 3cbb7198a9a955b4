// The hash before `second` reads as a branch. It ends the atom of `first`, which is rigid for another reason already.
// As in a library, the code that checks the hashes is not compiled with them.
// flags: -fsanitize=kcfi
struct s4_0;
volatile unsigned long sum;

__attribute__((noinline)) void first(unsigned long x) { sum = sum * 3 + x; }
__attribute__((noinline)) unsigned long second(struct s4_0 *unused, unsigned long x) { return first(x), x * 3; }
__attribute__((noinline)) unsigned word_before(const unsigned *volatile *place) { return (*place)[-1]; }
const unsigned *volatile pointers[] = {(const unsigned *)second};

int main(int count, char **words) { return word_before(pointers + count - 1) != 0x15579e0e; }
