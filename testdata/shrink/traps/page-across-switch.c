// One page of code serves two addresses, and the second is completed in a case of a switch.
// shrink-refuses: image-only
// refusal: code
volatile long one = 1;
int ten = 10;
__attribute__((noinline)) int first(void) { return ten + one; }
__attribute__((noinline)) int second(void) { return ten * 3 + one; }

__attribute__((naked)) void *pick(long which) {
  __asm__("adrp x12, _first@PAGE\n add x1, x12, _first@PAGEOFF\n"
          "adrp x9, Ltable@PAGE\n add x9, x9, Ltable@PAGEOFF\n"
          "adr x10, Lfirst\n ldrb w11, [x9, x0]\n add x10, x10, x11, lsl #2\n br x10\n"
          "Lfirst: mov x0, x1\n ret\n"
          "Lsecond: add x0, x12, _first@PAGEOFF\n ret\n"
          ".const\nLtable: .byte 0, (Lsecond - Lfirst) >> 2\n.text");
}

int main(void) { return pick(one) != first || pick(one - 1) != first || second() != 31; }
