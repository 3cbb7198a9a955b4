// A page stays in its register across a loop that is entered in its middle, and is used after it. The code just before
// that use gives the register another value, but does not lead there.
// expect-removed: 0
// expect-proved: 1
// origin: compiler

        .text
        .p2align 2

        .globl _main
_main:
        .cfi_startproc
        cbz     x0, Lother
        adrp    x12, _word@PAGE
        ldr     x1, [x12, _word@PAGEOFF]
        b       Lmiddle
Lloop:  sub     x1, x1, #1
        cbz     x1, Ldone
Lmiddle:
        b       Lloop
Lother: mov     x12, #1
        b       Lexit
Ldone:  ldr     x12, [x12, _word@PAGEOFF]
        sub     x12, x12, #3
Lexit:  mov     x0, x12
        mov     x12, #0
        ret
        .cfi_endproc

        .data
        .p2align 3
_word:  .quad 3

        .subsections_via_symbols
