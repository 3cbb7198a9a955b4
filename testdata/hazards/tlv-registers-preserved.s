// The call that finds a thread-local variable takes its descriptor in x0, and preserves x1 to
// x15. So compilers keep pages in scratch registers across it.
// expect-removed: 1
// expect-proved: 3
// origin: compiler

        .text
        .p2align 2

// A sequence that is safe to rewrite.
_safe:
Ls0:    adrp    x0, _safe_word@PAGE
Ls1:    ldr     x0, [x0, _safe_word@PAGEOFF]
        ret
        .loh AdrpLdr Ls0, Ls1

_thread_local:
        stp     x29, x30, [sp, #-16]!
        mov     x29, sp
        adrp    x9, _left@PAGE
        ldr     x10, [x9, _left@PAGEOFF]
        adrp    x0, _counter@TLVPPAGE
        ldr     x0, [x0, _counter@TLVPPAGEOFF]
        ldr     x8, [x0]
        blr     x8
        ldr     x11, [x0]
        add     x11, x11, x10
        str     x11, [x0]
        ldr     x0, [x9, _near@PAGEOFF]
        add     x0, x0, x11
        ldp     x29, x30, [sp], #16
        ret

// The call replaces x0, which is no base for the second descriptor.
_two_descriptors:
        stp     x29, x30, [sp, #-16]!
        mov     x29, sp
        adrp    x0, _counter@TLVPPAGE
        ldr     x0, [x0, _counter@TLVPPAGEOFF]
        ldr     x8, [x0]
        blr     x8
        ldr     x9, [x0]
        adrp    x0, _other@TLVPPAGE
        ldr     x0, [x0, _other@TLVPPAGEOFF]
        ldr     x8, [x0]
        blr     x8
        ldr     x0, [x0]
        add     x0, x0, x9
        ldp     x29, x30, [sp], #16
        ret

        .globl _main
_main:
        stp     x29, x30, [sp, #-16]!
        mov     x29, sp
        bl      _safe
        cmp     x0, #90
        mov     w0, #1
        b.ne    Lexit
        bl      _thread_local
        cmp     x0, #123
        mov     w0, #2
        b.ne    Lexit
        bl      _thread_local
        cmp     x0, #134
        mov     w0, #3
        b.ne    Lexit
        bl      _two_descriptors
        cmp     x0, #1122
        mov     w0, #4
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

        .section __DATA,__thread_data,thread_local_regular
        .p2align 3
_counter_init:
        .quad 100
_other_init:
        .quad 1000

        .section __DATA,__thread_vars,thread_local_variables
        .p2align 3
_counter:
        .quad __tlv_bootstrap, 0, _counter_init
_other: .quad __tlv_bootstrap, 0, _other_init

        .subsections_via_symbols
