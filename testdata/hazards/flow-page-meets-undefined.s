// A variable is set on one branch only. On the other, its register is left holding a page of code and constants.
// So the `add` after the join takes no page offset, although that page reaches it.
// expect-removed: 0
// expect-proved: 0
// shrink-refuses: image-only
// refusal: code
// origin: compiler

        .text
        .p2align 2

        .globl _main
_main:
        mov     x9, #7
        cbnz    x0, Ljoin
        adrp    x9, _constant@PAGE
        ldrb    w1, [x9, _constant@PAGEOFF]
Ljoin:  add     x9, x9, #8
        cmp     x0, #0
        csel    x1, x9, xzr, ne
        cmp     x1, #15
        cset    w0, ne
        ret

        .section __TEXT,__const
_constant:
        .byte 7

        .subsections_via_symbols
