// A pointer to a table, plus an offset, leads from the last constants of __TEXT across a small unwind table.
// Outlining makes that table grow.
// expect-removed: 0
// expect-proved: 0
// origin: compiler
// shrink-refuses: image-only/lld
// refusal: code

        .text
        .p2align 2

        .irp    number, 0, 1, 2, 3
_repeat\number:
        .cfi_startproc
        stp     x29, x30, [sp, #-16]!
        mov     x29, sp
        .cfi_def_cfa w29, 16
        .cfi_offset w30, -8
        .cfi_offset w29, -16
        .rept   8
        add     w0, w0, #3
        .endr
        add     w0, w0, #\number
        ldp     x29, x30, [sp], #16
        ret
        .cfi_endproc
        .endr

        .globl _main
_main:
        .cfi_startproc
        stp     x29, x30, [sp, #-16]!
        mov     x29, sp
        .cfi_def_cfa w29, 16
        .cfi_offset w30, -8
        .cfi_offset w29, -16
        adrp    x8, _biased@PAGE
        ldr     x8, [x8, _biased@PAGEOFF]
        sub     x8, x8, #800
        ldr     w0, [x8]
        cmp     w0, #11
        cset    w0, ne
        ldp     x29, x30, [sp], #16
        ret
        .cfi_endproc

        .section __TEXT,__const
        .p2align 2
_table: .long 11

        .data
        .p2align 3
_biased:
        .quad _table + 800
        .space 1024

        .subsections_via_symbols
