// An outlined function leaves a page in x9 for its callers, one of which reaches it by a tail
// call from another outlined function. Both hints are false: they were true before outlining.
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

_outlined:
La:     adrp    x9, _left@PAGE
Lb:     ldr     x0, [x9, _left@PAGEOFF]
        ret
        .loh AdrpLdr La, Lb

_inner:
Lc:     adrp    x10, _left@PAGE
Ld:     add     x11, x10, _left@PAGEOFF
        ret
        .loh AdrpAdd Lc, Ld

_outer: mov     x0, #1
        b       _inner

_direct:
        stp     x29, x30, [sp, #-16]!
        mov     x29, sp
        mov     x9, #0
        bl      _outlined
        ldr     x1, [x9, _near@PAGEOFF]
        add     x0, x0, x1
        ldp     x29, x30, [sp], #16
        ret

_nested:
        mov     x10, #0
        mov     x15, x30
        bl      _outer
        mov     x30, x15
        ldr     x1, [x10, _near@PAGEOFF]
        add     x0, x0, x1
        ret

        .globl _main
_main:
        stp     x29, x30, [sp, #-16]!
        mov     x29, sp
        bl      _safe
        cmp     x0, #90
        mov     w0, #1
        b.ne    Lexit
        bl      _direct
        cmp     x0, #23
        mov     w0, #2
        b.ne    Lexit
        bl      _nested
        cmp     x0, #13
        mov     w0, #3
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
_left:  .quad 11
_near:  .quad 12
        .p2align 12
        .space 0x48
_right: .quad 22                            // same page offset as _left, next page
        .quad 23

        .subsections_via_symbols
