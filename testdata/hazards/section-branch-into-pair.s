// Code in a second section branches into the middle of a pair in __text, reads a page that
// __text made, and has a pair of its own to rewrite. The first two hints are false.
// expect-removed: 2
// expect-proved: 2
// origin: constructed
// shrink-refuses: image-only
// refusal: needs-objects

        .text
        .p2align 2

// A sequence that is safe to rewrite.
_safe:
Ls0:    adrp    x0, _safe_word@PAGE
Ls1:    ldr     x0, [x0, _safe_word@PAGEOFF]
        ret
        .loh AdrpLdr Ls0, Ls1

_hot:
La:     adrp    x9, _left@PAGE
Lb:     add     x9, x9, _left@PAGEOFF
        ldr     x0, [x9]
        ret
        .loh AdrpAdd La, Lb

_to_cold:
Lc:     adrp    x10, _left@PAGE
Ld:     ldr     x0, [x10, _left@PAGEOFF]
        b       _cold_tail
        .loh AdrpLdr Lc, Ld

        .section __TEXT,__text_cold,regular,pure_instructions
        .p2align 2
_cold:  adrp    x9, _right@PAGE
        b       Lb

_cold_tail:
        ldr     x0, [x10, _near@PAGEOFF]
        ret

_cold_safe:
Le:     adrp    x0, _near@PAGE
Lf:     ldr     x0, [x0, _near@PAGEOFF]
        ret
        .loh AdrpLdr Le, Lf

        .text

        .globl _main
_main:
        stp     x29, x30, [sp, #-16]!
        mov     x29, sp
        bl      _safe
        cmp     x0, #90
        mov     w0, #1
        b.ne    Lexit
        bl      _hot
        cmp     x0, #11
        mov     w0, #2
        b.ne    Lexit
        bl      _cold
        cmp     x0, #22
        mov     w0, #3
        b.ne    Lexit
        bl      _to_cold
        cmp     x0, #12
        mov     w0, #4
        b.ne    Lexit
        bl      _cold_safe
        cmp     x0, #12
        mov     w0, #5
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
