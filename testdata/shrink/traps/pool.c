// The assembler puts the constant at the end of the section, in another atom, with no relocation.
volatile int first = 1, second = 2;

__attribute__((noinline)) unsigned long constant(void) {
  unsigned long value;
  __asm__("ldr %0, =0x1122334455667788" : "=r"(value));
  return value;
}

__attribute__((noinline)) int between(void) { return first + second; }

int main(void) { return constant() != 0x1122334455667788 || between() != 3; }
