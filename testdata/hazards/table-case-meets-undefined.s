// A case of a switch loads through a pointer. Other code falls into that case with the pointer undefined, and a page
// left in its register. The table's address comes from the caller, so its cases are not known.
// expect-removed: 0
// expect-proved: 0
// origin: compiler

        .text
        .p2align 2

_dispatch:
        cbz     x0, Lundefined
        mov     x10, x2
        adr     x9, Lother
        ldrb    w11, [x1, x0]
        add     x9, x9, x11, lsl #2
        br      x9
Lother: mov     x10, #0
        ret
Lundefined:
        adrp    x10, _words@PAGE
        ldr     x3, [x10, _words@PAGEOFF]
Lcase:  cbz     x0, Ldone
        ldr     x0, [x10, #8]
Ldone:  mov     x10, #0
        ret

        .globl _main
_main:
        stp     x29, x30, [sp, #-16]!
        mov     x29, sp
        mov     x0, #1
        adrp    x1, _table@PAGE
        add     x1, x1, _table@PAGEOFF
        adrp    x2, _record@PAGE
        add     x2, x2, _record@PAGEOFF
        bl      _dispatch
        cmp     x0, #42
        cset    w0, ne
        ldp     x29, x30, [sp], #16
        ret

        .data
        .p2align 12
_words: .quad 1, 2
_record:
        .quad 0, 42
_table: .byte 0, (Lcase - Lother) >> 2

        .subsections_via_symbols
