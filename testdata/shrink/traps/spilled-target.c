// A table's entries count from the table, as older compilers wrote them, and the sum reaches its
// branch through the stack.
// shrink-refuses: image-only
// refusal: code
int ten = 10, twenty = 20;
volatile long one = 1;

__attribute__((naked)) int pick(long which) {
  __asm__("adrp x9, Ltable@PAGE\n add x9, x9, Ltable@PAGEOFF\n"
          "ldrsw x10, [x9, x0, lsl #2]\n add x10, x9, x10\n str x10, [sp, #-8]\n ldr x10, [sp, #-8]\n br x10\n"
          "Lten: adrp x0, _ten@PAGE\n ldr w0, [x0, _ten@PAGEOFF]\n ret\n"
          "Ltwenty: adrp x0, _twenty@PAGE\n ldr w0, [x0, _twenty@PAGEOFF]\n ret\n"
          ".const\n.p2align 2\nLtable: .long Lten - Ltable, Ltwenty - Ltable\n.text");
}

int main(void) { return pick(one - 1) != 10 || pick(one) != 20; }
