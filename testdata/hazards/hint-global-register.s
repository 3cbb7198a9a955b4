// Under -ffixed-xN, a register may hold a global variable. Clang still writes a hint that calls it dead after its one use.
// expect-removed: 0
// expect-proved: 0
// origin: compiler
        .text
        .p2align 2
// The variable in x20 outlives a return to an unknown caller.
_restart:
L0:     adrp    x20, _program@PAGE
L1:     add     x20, x20, _program@PAGEOFF
L2:     ldr     w0, [x20, #4]
        ret
        .loh AdrpAddLdr L0, L1, L2
// So does the one in x9, which has no hint.
_restart_scratch:
        adrp    x9, _program@PAGE
        add     x9, x9, _program@PAGEOFF
        ldr     w0, [x9, #4]
        ret
_fetch:
        ldr     w0, [x20, #8]
        ret
_fetch_scratch:
        ldr     w0, [x9, #8]
        ret
        .globl _main
_main:
        stp     x29, x30, [sp, #-32]!
        stp     x20, x19, [sp, #16]
        mov     x29, sp
        adrp    x19, _handlers@PAGE
        add     x19, x19, _handlers@PAGEOFF
        mov     x20, #0
        ldr     x8, [x19]
        blr     x8
        ldr     x8, [x19, #8]
        blr     x8
        cmp     w0, #3
        mov     w0, #1
        b.ne    Ldone
        mov     x9, #0
        ldr     x8, [x19, #16]
        blr     x8
        ldr     x8, [x19, #24]
        blr     x8
        cmp     w0, #3
        mov     w0, #2
        b.ne    Ldone
// Here an unknown callee reads the variable, which is overwritten before the return.
        mov     x20, #0
L3:     adrp    x20, _program@PAGE
L4:     add     x20, x20, _program@PAGEOFF
L5:     ldr     w0, [x20, #4]
        .loh AdrpAddLdr L3, L4, L5
        ldr     x8, [x19, #8]
        blr     x8
        cmp     w0, #3
        mov     w0, #3
        csel    w0, wzr, w0, eq
Ldone:  ldp     x20, x19, [sp, #16]
        ldp     x29, x30, [sp], #32
        ret
        .data
        .p2align 3
_handlers:
        .quad   _restart, _fetch, _restart_scratch, _fetch_scratch
_program:
        .long   1, 2, 3, 4
        .subsections_via_symbols
