// Rust ends a backtrace at a function with this name. An equal function must keep code of its own, or its frame would
// end the backtrace too. Each returns the address that its callee would return to.
// expect-removed: 0
// expect-proved: 0
// origin: compiler

        .text
        .p2align 2

_return_address:
        mov     x0, x30
        ret

        .irp    name, __ZN3std28__rust_begin_short_backtraceE, _fenced
\name:
        .cfi_startproc
        stp     x29, x30, [sp, #-16]!
        mov     x29, sp
        .cfi_def_cfa w29, 16
        .cfi_offset w30, -8
        .cfi_offset w29, -16
        bl      _return_address
        ldp     x29, x30, [sp], #16
        ret
        .cfi_endproc
        .endr

        .globl _main
_main:
        stp     x19, x30, [sp, #-16]!
        bl      __ZN3std28__rust_begin_short_backtraceE
        mov     x19, x0
        bl      _fenced
        cmp     x0, x19
        cset    w0, eq
        ldp     x19, x30, [sp], #16
        ret

        .subsections_via_symbols
