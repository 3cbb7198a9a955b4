// Self-relative pointers to code, as Swift has, in an object that may not be cut at its symbols.
        .text
        .p2align 4
        .globl _table_call
_table_call:
        adrp    x8, _table@PAGE
        add     x8, x8, _table@PAGEOFF
        add     x8, x8, w0, uxtw #2
        ldrsw   x9, [x8]
        add     x8, x8, x9
        nop
        br      x8

        .section __TEXT,__const
        .p2align 2
_table:
        .long   _twin_a - _table
        .long   _second - _table - 4
        .long   _puts@GOT - .
