// A setjmp in the image writes only x0 and x10, but returns again after x8 has changed.
// expect-removed: 0
// expect-proved: 0
// origin: compiler

        .text
        .p2align 2
_save:
        mov     x10, sp
        stp     x10, x30, [x0]
        mov     w0, #0
        ret

_jump:
        adrp    x8, _right@PAGE
        strb    wzr, [x8, _right@PAGEOFF]
        ldp     x10, x30, [x0]
        mov     sp, x10
        mov     w0, #1
        ret

        .globl _main
_main:
        stp     x29, x30, [sp, #-32]!
        adrp    x8, _left@PAGE
Ls0:    ldrb    w9, [x8, _left@PAGEOFF]
        cbnz    w9, Ltry
Lcaught:
        adrp    x8, _left@PAGE
        ldrb    w9, [x8, _left@PAGEOFF]
        cmp     w9, #11
        cset    w0, ne
        ldp     x29, x30, [sp], #32
        ret
Ltry:
        add     x0, sp, #16
        bl      _save
        cbnz    w0, Lcaught
        add     x0, sp, #16
        bl      _jump
        brk     #1

        .data
        .p2align 12
        .space 0x48
_left:  .quad 11
        .p2align 12
        .space 0x48
_right: .quad 22

        .subsections_via_symbols
