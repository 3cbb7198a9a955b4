// The pointer `neighbour - 2` lies in the middle of a jump table. The table does not end there, so its last two entries
// must follow their cases too, or the function must keep its layout.
// expect-removed: 2
// origin: compiler

        .text
        .p2align 2

        .macro case number
Lcase\number:
Lp\number: adrp x0, _values@PAGE
Lq\number: add  x0, x0, _values@PAGEOFF
        ldp     x0, xzr, [x0, #8 * \number]
        ret
        .loh AdrpAdd Lp\number, Lq\number
        .endm

_switch:
        adrp    x9, Ltable@PAGE
        add     x9, x9, Ltable@PAGEOFF
        adr     x10, Lcase0
        ldrb    w11, [x9, x0]
        add     x10, x10, x11, lsl #2
        br      x10
        case 0
        case 1
        case 2
        case 3

        .globl _main
_main:
        stp     x29, x30, [sp, #-16]!
        mov     x29, sp
        .irp number, 0, 1, 2, 3
        mov     x0, #\number
        bl      _switch
        cmp     x0, #100 + \number
        mov     w0, #1 + \number
        b.ne    Lexit
        .endr
        mov     w0, #0
Lexit:
        ldp     x29, x30, [sp], #16
        ret

        .const
Ltable:
        .irp number, 0, 1, 2, 3
        .byte (Lcase\number - Lcase0) >> 2
        .endr
_neighbour:
        .byte 3, 6, 9, 3

        .data
        .p2align 3
_values: .quad 100, 101, 102, 103, 104
_biased: .quad _neighbour - 2

        .subsections_via_symbols
