// x8 carries the address of a returned structure, far away and at the start of a page, into a
// call through a pointer. The add of zero changes nothing, but without it x8 would pass for a
// dead page.
// expect-removed: 1
// expect-proved: 1
// origin: compiler

        .text
        .p2align 2

// A sequence that is safe to rewrite.
_safe:
Ls0:    adrp    x0, _safe_word@PAGE
Ls1:    ldr     x0, [x0, _safe_word@PAGEOFF]
        ret
        .loh AdrpLdr Ls0, Ls1

_fill:  mov     x9, #7
        str     x9, [x8]
        ret

_call:  stp     x29, x30, [sp, #-16]!
        mov     x29, sp
        adrp    x9, _pointer@PAGE
        ldr     x9, [x9, _pointer@PAGEOFF]
        mov     x8, #0
La:     adrp    x8, _far@PAGE
Lb:     add     x8, x8, _far@PAGEOFF
        blr     x9
        adrp    x8, _far@PAGE
        ldr     x0, [x8, _far@PAGEOFF]
        ldp     x29, x30, [sp], #16
        ret
        .loh AdrpAdd La, Lb

        .globl _main
_main:
        stp     x29, x30, [sp, #-16]!
        mov     x29, sp
        bl      _safe
        cmp     x0, #90
        mov     w0, #1
        b.ne    Lexit
        bl      _call
        cmp     x0, #7
        mov     w0, #2
        b.ne    Lexit
        mov     w0, #0
Lexit:
        ldp     x29, x30, [sp], #16
        ret

        .data
        .p2align 12
_data_start:
        .space 0x40
_safe_word:
        .quad 90
_pointer:
        .quad _fill
        .zerofill __DATA,__bss,_gap,0x200000,12
        .zerofill __DATA,__bss,_far,0x100,12

        .subsections_via_symbols
