// A computed goto enters an adjacent pair at its second half, with another page in the
// register, and another of its labels reads a page from before the branch. Only pointers in
// data mark them. The hint is false.
// expect-removed: 1
// expect-proved: 1
// origin: constructed

        .text
        .p2align 2

// A sequence that is safe to rewrite.
_safe:
Ls0:    adrp    x0, _safe_word@PAGE
Ls1:    ldr     x0, [x0, _safe_word@PAGEOFF]
        ret
        .loh AdrpLdr Ls0, Ls1

_goto:  adrp    x12, _right@PAGE
        adrp    x13, _left@PAGE
        ldr     x14, [x13, _left@PAGEOFF]
        adrp    x9, _labels@PAGE
        add     x9, x9, _labels@PAGEOFF
        ldr     x9, [x9, x0, lsl #3]
        br      x9
La:     adrp    x12, _left@PAGE
Lb:     add     x12, x12, _left@PAGEOFF
        ldr     x0, [x12]
        ret
Lc:     ldr     x0, [x13, _near@PAGEOFF]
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
        mov     x0, #0
        bl      _goto
        cmp     x0, #11
        mov     w0, #2
        b.ne    Lexit
        mov     x0, #1
        bl      _goto
        cmp     x0, #22
        mov     w0, #3
        b.ne    Lexit
        mov     x0, #2
        bl      _goto
        cmp     x0, #12
        mov     w0, #4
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
_labels:
        .quad La, Lb, Lc

        .subsections_via_symbols
