// A program finds __text by name among its own load commands, and reads it.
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

_check: stp     x29, x30, [sp, #-32]!
        stp     x19, x20, [sp, #16]
        adrp    x19, __mh_execute_header@PAGE
        add     x19, x19, __mh_execute_header@PAGEOFF
        add     x20, x19, #96               // 80 bytes before the first section's header
1:      add     x20, x20, #80
        mov     x0, x20
        adrp    x1, l_name@PAGE
        add     x1, x1, l_name@PAGEOFF
        bl      _strcmp
        cbnz    w0, 1b
        ldr     w0, [x20, #48]              // offset
        ldr     x1, [x20, #40]              // size
        add     x0, x19, x0
        lsr     x1, x1, #2
        ldp     x19, x20, [sp, #16]
        ldp     x29, x30, [sp], #32
        b       _count_nops

        .globl _main
_main:
        stp     x29, x30, [sp, #-16]!
        mov     x29, sp
        bl      _module
        cmp     x0, #11
        mov     w0, #1
        b.ne    Lexit
        bl      _check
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

        .cstring
l_name: .asciz "__text"

        .subsections_via_symbols
