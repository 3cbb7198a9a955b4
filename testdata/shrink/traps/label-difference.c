// A table holds the distance to a label, as fixup tables do. The label is as far into its function as
// the entry is into its section, so the relocation is `function - section` with no addend.
// breaks-promise: a lone relative pointer
int value = 5;
volatile int one = 1;

__attribute__((naked)) int function(void) {
  __asm__("adrp x8, _value@PAGE\n ldr w0, [x8, _value@PAGEOFF]\n"
          "Lsite: add w0, w0, #1\n ret\n"
          ".section __TEXT,__sites\n.p2align 2\n"
          "_sites: .long 0, 0, Lsite - .\n.text");
}
extern const int sites[];

int main(void) {
  const int *volatile entry = sites + 2;
  return function() != 5 + one || *(const unsigned *)((const char *)entry + *entry) != 0x11000400;
}
