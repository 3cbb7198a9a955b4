// A coroutine switch in the image never writes x8, but the coroutine that it resumes does.
// The second adrp is no repeat.
// expect-removed: 0
// expect-proved: 0
// origin: compiler

        .text
        .p2align 2

// switch(from, to), cut down to the registers that this program needs.
_switch:
        mov     x10, sp
        stp     x10, x30, [x0]
        ldp     x10, x30, [x1]
        mov     sp, x10
        ret

_other:
        adrp    x8, _right@PAGE
        strb    wzr, [x8, _right@PAGEOFF]
        mov     x2, x0
        mov     x0, x1
        mov     x1, x2
        bl      _switch
        brk     #1

        .globl _main
_main:
        stp     x29, x30, [sp, #-48]!
        add     x0, sp, #16
        add     x1, sp, #32
        sub     x9, sp, #1024
        adrp    x10, _other@PAGE
        add     x10, x10, _other@PAGEOFF
        stp     x9, x10, [x1]
        adrp    x8, _left@PAGE
        ldrb    w9, [x8, _left@PAGEOFF]
        cbnz    w9, Lyield
Lresume:
        adrp    x8, _left@PAGE
        ldrb    w9, [x8, _left@PAGEOFF]
        cmp     w9, #11
        cset    w0, ne
        ldp     x29, x30, [sp], #48
        ret
Lyield:
        bl      _switch
        b       Lresume

        .data
        .p2align 12
        .space 0x48
_left:  .quad 11
        .p2align 12
        .space 0x48
_right: .quad 22

        .subsections_via_symbols
