// Under -mspeculative-load-hardening, instructions follow a call that never returns. If that function is the last one,
// control seems to run off the end of __text, so the function has to stay last in every order.
// expect-removed: 0
// origin: compiler
        .text
        .p2align 2
        .globl _main
_main:
        .cfi_startproc
        stp     x29, x30, [sp, #-16]!
        mov     x29, sp
        bl      _status
        bl      _die
        brk     #1
        .cfi_endproc
_status:
        .cfi_startproc
L0:     adrp    x0, _zero@PAGE
L1:     ldr     x0, [x0, _zero@PAGEOFF]
        ret
        .loh AdrpLdr L0, L1
        .cfi_endproc
_die:
        .cfi_startproc
        stp     x29, x30, [sp, #-16]!
        mov     x29, sp
        bl      _exit
        cmp     sp, #0
        csetm   x16, ne
        .cfi_endproc
        .data
        .p2align 3
_zero:  .quad   0
        .subsections_via_symbols
