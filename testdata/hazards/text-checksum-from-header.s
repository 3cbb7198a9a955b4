// A program reads its own code by counting from its Mach-O header, and takes no address of code to load from.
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

_module:
        adrp    x0, _word@PAGE
        ldr     x0, [x0, _word@PAGEOFF]
        ret

// The words from the header to the end of _module.
_words: adr     x1, _words
        sub     x1, x1, x0
        lsr     x1, x1, #2
        ret

        .globl _main
_main:
        stp     x29, x30, [sp, #-16]!
        mov     x29, sp
        bl      _module
        cmp     x0, #11
        mov     w0, #1
        b.ne    Lexit
        adrp    x0, __mh_execute_header@PAGE
        add     x0, x0, __mh_execute_header@PAGEOFF
        bl      _words
        bl      _count_nops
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
