// The callee, reached through a stub, keeps x2, as a C++ thread_local wrapper (cxx_fast_tls) does.
// The hint is false, and a definite read follows the call.
// expect-removed: 0
// expect-proved: 0
// origin: constructed
        .text
        .p2align 2
        .globl __ZTW1v
        .weak_definition __ZTW1v
__ZTW1v:
        ret
        .globl _main
_main:
        stp     x29, x30, [sp, #-16]!
        mov     x2, #0
L0:     adrp    x2, _left@PAGE
L1:     ldr     x1, [x2, _left@PAGEOFF]
        bl      __ZTW1v
        ldr     x1, [x2, _left@PAGEOFF]
        cmp     x1, #11
        cset    w0, ne
        ldp     x29, x30, [sp], #16
        ret
        .loh AdrpLdr L0, L1
        .data
        .p2align 3
_left:  .quad 11
        .subsections_via_symbols
