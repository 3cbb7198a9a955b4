// The constant reads as a call of the function before. Its own function ends in a `br`, so its address could be a
// label's.
// shrink-refuses: image-only
// refusal: needs-objects
int near, far;

__attribute__((noinline)) int *before(void) {
  __asm__ volatile("" ::"r"(&near), "r"(&far), "r"(&near + 1));
  return &far;
}

__attribute__((noinline)) int constant(int (*check)(unsigned), long offset) {
  unsigned value;
  __asm__ volatile("adr x9, 1f\n ldr %w0, [x9, %1]\n b 2f\n1: .long 0x97fffff5\n2:" : "=r"(value) : "r"(offset) : "x9");
  return check(value);
}

static int differs(unsigned value) { return value != 0x97fffff5; }
int (*volatile check)(unsigned) = differs;

int main(int count, char **words) { return before() != &far || constant(check, count - 1); }
