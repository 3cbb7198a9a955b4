// LLVM merges a static with an equal anonymous constant, and keeps the anonymous name. So these four are two keys from C and
// two from Rust, and each must keep an address of its own.
// expect-removed: 0
// expect-proved: 0
// origin: compiler

        .text
        .p2align 2

        .globl _main
_main:
        adrp    x0, l_.str@PAGE
        add     x0, x0, l_.str@PAGEOFF
        adrp    x1, l_.str.1@PAGE
        add     x1, x1, l_.str.1@PAGEOFF
        adrp    x2, l_anon.0@PAGE
        add     x2, x2, l_anon.0@PAGEOFF
        adrp    x3, l_anon.1@PAGE
        add     x3, x3, l_anon.1@PAGEOFF
        cmp     x0, x1
        ccmp    x2, x3, #4, ne
        cset    w0, eq
        ret

        .section __TEXT,__const
_named: .ascii "first"
l_.str: .asciz "the context of an observer"
l_.str.1:
        .asciz "the context of an observer"
l_anon.0:
        .byte 0
l_anon.1:
        .byte 0

        .subsections_via_symbols
