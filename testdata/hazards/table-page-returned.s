// A jump table enters an adjacent pair at its second half, with another page in the register.
// That page is made by an outlined function. The hint is false.
// expect-removed: 1
// expect-proved: 1
// origin: constructed

        .text
        .p2align 2

// A sequence that is safe to rewrite.
_safe:
Ls0:    adrp    x0, _safe_word@PAGE
Ls1:    ldr     x0, [x0, _safe_word@PAGEOFF]
        ret
        .loh AdrpLdr Ls0, Ls1

_dispatch:
        stp     x29, x30, [sp, #-16]!
        mov     x29, sp
        sub     sp, sp, #16
        bl      _outlined
        adrp    x9, Ldispatch_table@PAGE
        add     x9, x9, Ldispatch_table@PAGEOFF
        adr     x10, Ldispatch0
        ldrb    w11, [x9, x0]
        add     x10, x10, x11, lsl #2
        br      x10
Ldispatch0:
        adrp    x8, _left@PAGE
Ldispatch1:
        add     x8, x8, _left@PAGEOFF
        ldr     x0, [x8]
        add     sp, sp, #16
        ldp     x29, x30, [sp], #16
        ret
        .loh AdrpAdd Ldispatch0, Ldispatch1

        .const
Ldispatch_table:
        .byte 0, 1
        .text

_outlined:
        adrp    x8, _right@PAGE
        ret

        .globl _main
_main:
        stp     x29, x30, [sp, #-16]!
        mov     x29, sp
        bl      _safe
        cmp     x0, #90
        mov     w0, #1
        b.ne    Lexit
        mov     x0, #0
        bl      _dispatch
        cmp     x0, #11
        mov     w0, #2
        b.ne    Lexit
        mov     x0, #1
        bl      _dispatch
        cmp     x0, #22
        mov     w0, #3
        b.ne    Lexit
        mov     w0, #0
Lexit:
        ldp     x29, x30, [sp], #16
        ret

        .data
        .p2align 12
_data_start:
        .space 0x40
_safe_word:
        .quad 90
_left:  .quad 11
_near:  .quad 12
        .p2align 12
        .space 0x48
_right: .quad 22                            // same page offset as _left, next page
        .quad 23

        .subsections_via_symbols
