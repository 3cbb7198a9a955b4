// The constant reads as a branch to the function before. Its own function has an FDE, as its frame is too large for a
// compact encoding, so unwind data covers the constant too.
// flags: -fomit-frame-pointer -fno-stack-protector
// shrink-refuses: image-only
// refusal: needs-objects
int near, far;

__attribute__((noinline)) int *before(void) {
  __asm__ volatile("" ::"r"(&near), "r"(&far), "r"(&near + 1));
  return &far;
}

__attribute__((noinline)) unsigned constant(int index) {
  volatile char large[70000];
  unsigned value;
  large[index] = 1;
  __asm__ volatile("ldr %w0, 1f\n b 2f\n1: .long 0x17fffff2\n2:" : "=r"(value));
  return value;
}

int main(int count, char **words) { return before() != &far || constant(count) != 0x17fffff2; }
