// A pointer to a table, less its first index, lands in a function with a `br`, and so looks like a label.
// expect-removed: 0
// expect-proved: 0
// origin: compiler

        .text
        .p2align 2

        .globl _main
_main:
        adrp    x8, _biased@PAGE
        ldr     x8, [x8, _biased@PAGEOFF]
        ldrb    w0, [x8, #48]
        cmp     w0, #7
        cset    w0, ne
        ret

_landed_in:
        .rept 8
        add     x0, x0, #1
        .endr
        br      x0

_first:
        .rept 3
        add     w0, w0, #1
        .endr
        ret

// This is folded, so that the table comes nearer to the place where the pointer lands.
_copy_of_first:
        .rept 3
        add     w0, w0, #1
        .endr
        ret

        .section __TEXT,__const
        .p2align 2
_table: .byte 7

        .data
        .p2align 3
_biased:
        .quad _table - 48

        .subsections_via_symbols
