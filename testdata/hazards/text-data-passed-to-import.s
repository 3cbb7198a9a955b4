// Bytes in __text, with their own symbol, are read only by an import. Their address comes from
// adrp and add, not from a pointer in data. They hold no 0xd5 until a nop is put there.
// expect-removed: 0
// expect-proved: 0
// origin: constructed
// shrink-refuses: map image-only
// refusal: self-hashing
        .text
        .p2align 2
        .globl _main
_main:
        stp     x29, x30, [sp, #-16]!
        adrp    x0, _blob@PAGE
        add     x0, x0, _blob@PAGEOFF
        mov     w1, #0xd5
        mov     x2, #12
        bl      _memchr
        cmp     x0, #0
        cset    w0, ne
        ldp     x29, x30, [sp], #16
        ret
_blob:  .long 0xb0000000, 0x91004000, 0xd65f03c0
        .subsections_via_symbols
