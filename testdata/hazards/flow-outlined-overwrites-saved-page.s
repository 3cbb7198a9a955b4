// A callee-saved register holds the page on which the code ends and the constants start. An outlined function then
// gives that register another value, so the `add` after the call takes no page offset.
// expect-removed: 0
// expect-proved: 0
// origin: constructed

        .text
        .p2align 2

_outlined:
        mov     x19, x0
        ret

        .globl _main
_main:
        stp     x20, x19, [sp, #-32]!
        stp     x29, x30, [sp, #16]
        add     x29, sp, #16
        adrp    x19, _constant@PAGE
        ldr     x0, [x19, _constant@PAGEOFF]
        bl      _outlined
        add     x1, x19, #8
        cmp     x1, #15
        cset    w0, ne
        ldp     x29, x30, [sp, #16]
        ldp     x20, x19, [sp], #32
        ret

        .section __TEXT,__const
        .p2align 3
_constant:
        .quad 7

        .subsections_via_symbols
