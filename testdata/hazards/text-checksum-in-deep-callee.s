// A program reads its own code four calls away from where it takes the address, as a MAC over a hash does.
// origin: constructed
// shrink-refuses: map image-only
// refusal: self-hashing

        .text
        .p2align 2

// Counts the nops in the x1 words at x0.
_count_nops:
        mov     x9, x0
        mov     x0, #0
        mov     w10, #0x201f
        movk    w10, #0xd503, lsl #16
1:      ldr     w11, [x9], #4
        cmp     w11, w10
        cinc    x0, x0, eq
        subs    x1, x1, #1
        b.ne    1b
        ret

_update:
        b       _count_nops
_digest:
        b       _update
_mac:   b       _digest

_module:
        adrp    x0, _word@PAGE
        ldr     x0, [x0, _word@PAGEOFF]
        ret

        .globl _main
_main:
        stp     x29, x30, [sp, #-16]!
        mov     x29, sp
        bl      _module
        cmp     x0, #11
        mov     w0, #1
        b.ne    Lexit
        adrp    x0, _module@PAGE
        add     x0, x0, _module@PAGEOFF
        mov     x1, #3
        bl      _mac
        cmp     x0, #0
        mov     w0, #2
        b.ne    Lexit
        mov     w0, #0
Lexit:
        ldp     x29, x30, [sp], #16
        ret

        .data
        .p2align 3
_word:  .quad 11

        .subsections_via_symbols
