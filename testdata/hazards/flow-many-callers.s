// An outlined function has more callers than half the search's fuel. The one that reads x9 is dropped.
// expect-removed: 0
// expect-proved: 0
// origin: constructed
        .text
        .p2align 2
        .globl _main
_main:
        stp     x29, x30, [sp, #-16]!
        mov     x9, #0
        bl      _outlined
        ldr     x1, [x9, _left@PAGEOFF]
        cmp     x1, #11
        cset    w0, ne
        ldp     x29, x30, [sp], #16
        ret
_outlined:
        adrp    x9, _left@PAGE
        ldr     x0, [x9, _left@PAGEOFF]
        ret
_many:
        .rept 1500
        b       _outlined
        .endr
        .data
        .p2align 3
_left:  .quad 11
        .subsections_via_symbols
