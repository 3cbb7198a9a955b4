// A function with no unwind data ends in a tail call, and the next function's type hash follows it, as under
// -fsanitize=kcfi. So it does not look compiled, and the `adr` that the linker makes in it might be data.
// expect-removed: 0
// expect-proved: 0
// shrink-refuses: hinted-image-only
// refusal: needs-objects
// origin: compiler

        .text
        .p2align 2

_check:
        ldr     w0, [x0]
        cmp     w0, #7
        cset    w0, ne
        ret

        .globl _main
_main:
Lpage:  adrp    x0, _constant@PAGE
Lsum:   add     x0, x0, _constant@PAGEOFF
        b       _check
        .loh AdrpAdd Lpage, Lsum
        .long   0x00050794

_next:
        ret

        .section __TEXT,__const
        .p2align 2
_constant:
        .long 7

        .subsections_via_symbols
