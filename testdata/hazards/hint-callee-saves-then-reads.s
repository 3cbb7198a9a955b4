// A false hint says that a page in x19 has one user. A callee saves x19, as if to reuse it, and then reads it.
// origin: constructed

        .text
        .p2align 2

_helper:
        stp     x19, x20, [sp, #-16]!
        ldr     x1, [x19, _word@PAGEOFF]
        ldp     x19, x20, [sp], #16
        ret

_twice: stp     x19, x30, [sp, #-16]!
        mov     x19, #0
L0:     adrp    x19, _word@PAGE
L1:     ldr     x0, [x19, _word@PAGEOFF]
        bl      _helper
        add     x0, x0, x1
        ldp     x19, x30, [sp], #16
        ret
        .loh AdrpLdr L0, L1

        .globl _main
_main:
        stp     x29, x30, [sp, #-16]!
        mov     x29, sp
        bl      _twice
        cmp     x0, #22
        mov     w0, #1
        b.ne    Lexit
        mov     w0, #0
Lexit:
        ldp     x29, x30, [sp], #16
        ret

        .data
        .p2align 3
_word:  .quad 11

        .subsections_via_symbols
