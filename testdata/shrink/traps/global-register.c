// An interpreter keeps its instruction pointer in a global register variable. The handler that sets it is called through
// a pointer, so nothing is seen to read the register after its `ret`.
// flags: -ffixed-x9
register const int *next __asm__("x9");
int program[4] = {1, 2, 3}, other[4] = {7, 7, 7};
volatile int result;

__attribute__((noinline)) static void restart(void) { next = program, result = next[1]; }
__attribute__((noinline)) static void fetch(void) { result = next[2]; }
void (*volatile handlers[])(void) = {restart, fetch};

int main(void) {
  next = other;
  handlers[0]();
  handlers[1]();
  return result != 3;
}
