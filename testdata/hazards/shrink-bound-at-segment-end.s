// A section of registrations ends exactly where its segment does, so its end is also the start of the next segment. The
// constants before it are equal, and folding them would move it.
// expect-removed: 0
// expect-proved: 0
// origin: compiler

        .text
        .p2align 2

        .globl _main
_main:
        adrp    x8, _addresses@PAGE
        add     x8, x8, _addresses@PAGEOFF
        ldp     x0, x1, [x8]
        sub     x0, x1, x0
        mov     x1, #16352
        cmp     x0, x1
        cset    w0, ne
        ret

        .section __DATA_CONST,__const
        .p2align 3
_named: .quad _main
l_anon.0:
        .quad _main
l_anon.1:
        .quad _main

        .section __DATA_CONST,__other
        .p2align 3
_other: .quad 1

        .section __DATA_CONST,__regs
        .p2align 3
_registrations:
        .space 16352, 1

        .data
        .p2align 3
_addresses:
        .quad section$start$__DATA_CONST$__regs, section$end$__DATA_CONST$__regs
        .quad l_anon.0, l_anon.1

        .subsections_via_symbols
