// An outlined function leaves a page in x2, which its caller reads only after more
// instructions than a bounded search would follow. Giving up is no evidence for the hint,
// which is false.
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

_outlined:
La:     adrp    x2, _left@PAGE
Lb:     add     x3, x2, _left@PAGEOFF
        ret
        .loh AdrpAdd La, Lb

_reads: stp     x29, x30, [sp, #-16]!
        mov     x29, sp
        mov     x2, #0
        bl      _outlined
        .rept 5000
        add     x3, x3, #1
        .endr
        ldr     x0, [x2, _near@PAGEOFF]
        ldp     x29, x30, [sp], #16
        ret

        .globl _main
_main:
        stp     x29, x30, [sp, #-16]!
        mov     x29, sp
        bl      _safe
        cmp     x0, #90
        mov     w0, #1
        b.ne    Lexit
        bl      _reads
        cmp     x0, #12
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
_left:  .quad 11
_near:  .quad 12
        .p2align 12
        .space 0x48
_right: .quad 22                            // same page offset as _left, next page
        .quad 23

        .subsections_via_symbols
