// A preserve_none function takes its last arguments in x9 to x15. The caller also loads through one of
// them. The callee is a weak definition, so the call goes through a stub, as one to an import does.
// origin: compiler

        .text
        .p2align 2

        .globl _callee
        .weak_definition _callee
_callee:
        ldr     x0, [x10]
        add     x0, x0, x1
        ret

_call:  stp     x29, x30, [sp, #-16]!
        mov     x10, #0
        adrp    x10, _word@PAGE
        add     x10, x10, _word@PAGEOFF
        ldr     x1, [x10]
        bl      _callee
        mov     x10, #0
        ldp     x29, x30, [sp], #16
        ret

        .globl _main
_main:
        stp     x29, x30, [sp, #-16]!
        mov     x29, sp
        bl      _call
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
