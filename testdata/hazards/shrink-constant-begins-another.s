// One anonymous constant begins another, as Rust's "parse" does "parse_header". They must not get one address.
// expect-removed: 0
// expect-proved: 0
// origin: compiler

        .text
        .p2align 2

        .globl _main
_main:
        adrp    x0, l_anon.short@PAGE
        add     x0, x0, l_anon.short@PAGEOFF
        adrp    x1, l_anon.long@PAGE
        add     x1, x1, l_anon.long@PAGEOFF
        cmp     x0, x1
        cset    w0, eq
        ret

        .section __TEXT,__const
_named: .ascii "first"
l_anon.long:
        .ascii "parse_the_whole_header_now"
l_anon.short:
        .ascii "parse_the_whole_header"

        .subsections_via_symbols
