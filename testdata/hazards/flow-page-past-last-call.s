// A page of code and constants stays in its register during a call that never returns. The instruction after that
// call adds to an ordinary pointer in the same register, and takes no page offset.
// expect-removed: 0
// expect-proved: 0
// shrink-refuses: image-only
// refusal: code
// origin: compiler

        .text
        .p2align 2

_fail:
        brk     #1

        .globl _main
_main:
        stp     x20, x19, [sp, #-32]!
        stp     x29, x30, [sp, #16]
        add     x29, sp, #16
        mov     x20, #7
        cbnz    x0, Lsum
        adrp    x20, _constant@PAGE
        ldrb    w0, [x20, _constant@PAGEOFF]
        bl      _fail
Lsum:   add     x1, x20, #8
        cmp     x1, #15
        cset    w0, ne
        ldp     x29, x30, [sp, #16]
        ldp     x20, x19, [sp], #32
        ret

        .section __TEXT,__const
_constant:
        .byte 7

        .subsections_via_symbols
