// A page in a callee-saved register is read again only when setjmp returns for the second
// time. Before the jump the register holds another page.
// expect-removed: 1
// expect-proved: 1
// origin: compiler

        .text
        .p2align 2

// A sequence that is safe to rewrite.
_safe:
Ls0:    adrp    x0, _safe_word@PAGE
Ls1:    ldr     x0, [x0, _safe_word@PAGEOFF]
        ret
        .loh AdrpLdr Ls0, Ls1

_jump:
        stp     x20, x19, [sp, #-32]!
        stp     x29, x30, [sp, #16]
        add     x29, sp, #16
        adrp    x19, _left@PAGE
        ldr     x20, [x19, _left@PAGEOFF]
        adrp    x0, _buffer@PAGE
        add     x0, x0, _buffer@PAGEOFF
        bl      __setjmp
        cbnz    w0, Lagain
        adrp    x19, _right@PAGE
        ldr     x1, [x19, _right@PAGEOFF]
        adrp    x0, _buffer@PAGE
        add     x0, x0, _buffer@PAGEOFF
        bl      __longjmp
Lagain: ldr     x0, [x19, _near@PAGEOFF]
        add     x0, x0, x20
        ldp     x29, x30, [sp, #16]
        ldp     x20, x19, [sp], #32
        ret

        .globl _main
_main:
        stp     x29, x30, [sp, #-16]!
        mov     x29, sp
        bl      _safe
        cmp     x0, #90
        mov     w0, #1
        b.ne    Lexit
        bl      _jump
        cmp     x0, #23
        mov     w0, #2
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
_buffer:
        .space 512

        .subsections_via_symbols
