// An outlined function replaces the address of a table in a callee-saved register. The dispatch therefore reads another
// table than the one that its own function builds.
// expect-removed: 1
// origin: constructed

        .text
        .p2align 2

_outlined:
        mov     x19, x0
        ret

_switch:
        stp     x20, x19, [sp, #-32]!
        stp     x29, x30, [sp, #16]
        add     x29, sp, #16
        adrp    x19, Lunused@PAGE
        add     x19, x19, Lunused@PAGEOFF
        bl      _outlined
        mov     x0, #1
        adr     x10, Lcase0
        ldrb    w11, [x19, x0]
        add     x10, x10, x11, lsl #2
        br      x10
Lcase0:
La:     adrp    x0, _word@PAGE
Lb:     add     x0, x0, _word@PAGEOFF
Lc:     adrp    x1, _word@PAGE
Ld:     add     x1, x1, _word@PAGEOFF
        b       Lexit
Lcase1:
        mov     w0, #0
        b       Lexit
        mov     w0, #1
Lexit:
        ldp     x29, x30, [sp, #16]
        ldp     x20, x19, [sp], #32
        ret
        .loh AdrpAdd La, Lb
        .loh AdrpAdd Lc, Ld

        .globl _main
_main:
        adrp    x0, Ltable@PAGE
        add     x0, x0, Ltable@PAGEOFF
        b       _switch

        .const
Lunused:
        .byte 0, 0
Ltable:
        .byte 0, (Lcase1 - Lcase0) >> 2

        .data
        .p2align 3
_word:  .quad 0

        .subsections_via_symbols
