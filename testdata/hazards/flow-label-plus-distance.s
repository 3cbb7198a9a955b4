// Data holds one label of a function. The caller adds a distance to it, and the function branches to the sum as to
// any pointer. The `adrp` there repeats an earlier one only on the way that falls through.
// expect-removed: 0
// expect-proved: 0
// origin: compiler

        .text
        .p2align 2

_run:
        mov     x8, #0
        br      x0
Lbase:  adrp    x8, _first@PAGE
        ldrb    w1, [x8, _first@PAGEOFF]
Lnext:  adrp    x8, _second@PAGE
        ldrb    w0, [x8, _second@PAGEOFF]
        mov     x8, #0
        ret

        .globl _main
_main:
        stp     x29, x30, [sp, #-16]!
        mov     x29, sp
        adrp    x9, _labels@PAGE
        add     x9, x9, _labels@PAGEOFF
        ldp     x0, x1, [x9]
        add     x0, x0, x1
        bl      _run
        cmp     w0, #22
        cset    w0, ne
        ldp     x29, x30, [sp], #16
        ret

        .data
        .p2align 3
_labels:
        .quad Lbase, Lnext - Lbase
_first: .byte 11
_second:
        .byte 22

        .subsections_via_symbols
