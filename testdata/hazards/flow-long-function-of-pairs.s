// Any pair of a long function may be skipped, so each page stays intact up to the function's end. Nothing reads x9 there,
// and all its pairs can go. x10 is read there, so what is known of x9 must not be taken for it.
// expect-removed: 1500
// expect-proved: 1500
// expect-at-most: 1500
// origin: constructed

        .text
        .p2align 2

        .macro skippable_pair page
        cbz     x1, Lskip\@
La\@:   adrp    \page, _word@PAGE
Lb\@:   add     x0, \page, _word@PAGEOFF
        .loh AdrpAdd La\@, Lb\@
Lskip\@:
        .endm

        .globl _main
_main:
        mov     x1, #1
        mov     x10, #0
        .rept 1500
        skippable_pair x9
        skippable_pair x10
        .endr
        and     x0, x0, #~0xfff
        cmp     x0, x10
        cset    w0, ne
        ret

        .data
        .p2align 3
_word:  .quad 0

        .subsections_via_symbols
