// x9 holds an address beside a far target, and a call overwrites it: directly, in a tail call,
// by falling into the next function, through a pointer, or perhaps in an import.
// expect-removed: 1
// expect-proved: 1
// origin: constructed

        .text
        .p2align 2

// A sequence that is safe to rewrite.
_safe:
Ls0:    adrp    x0, _safe_word@PAGE
Ls1:    ldr     x0, [x0, _safe_word@PAGEOFF]
        ret
        .loh AdrpLdr Ls0, Ls1

_tail:  cbnz    x10, Lgo
        ret
Lgo:    b       _clobber

_falls: mov     x12, #0
_clobber:
Lclobber:
        mov     x9, #0
        ret

_by_callee:
        stp     x29, x30, [sp, #-16]!
        mov     x29, sp
        adrp    x9, _far@PAGE
        add     x9, x9, _far@PAGEOFF
        mov     x10, #7
        stp     x10, x10, [x9]
        stp     xzr, xzr, [x9, #16]
        bl      _clobber
        adrp    x11, _far+8@PAGE
        ldr     x0, [x11, _far+8@PAGEOFF]
        ldp     x29, x30, [sp], #16
        ret

_by_tail_call:
        stp     x29, x30, [sp, #-16]!
        mov     x29, sp
        adrp    x9, _far@PAGE
        add     x9, x9, _far@PAGEOFF
        mov     x10, #7
        stp     x10, x10, [x9]
        stp     xzr, xzr, [x9, #16]
        bl      _tail
        adrp    x11, _far+8@PAGE
        ldr     x0, [x11, _far+8@PAGEOFF]
        ldp     x29, x30, [sp], #16
        ret

_by_fall_through:
        stp     x29, x30, [sp, #-16]!
        mov     x29, sp
        adrp    x9, _far@PAGE
        add     x9, x9, _far@PAGEOFF
        mov     x10, #7
        stp     x10, x10, [x9]
        stp     xzr, xzr, [x9, #16]
        bl      _falls
        adrp    x11, _far+8@PAGE
        ldr     x0, [x11, _far+8@PAGEOFF]
        ldp     x29, x30, [sp], #16
        ret

_by_pointer:
        stp     x29, x30, [sp, #-16]!
        mov     x29, sp
        adrp    x9, _far@PAGE
        add     x9, x9, _far@PAGEOFF
        mov     x10, #7
        stp     x10, x10, [x9]
        stp     xzr, xzr, [x9, #16]
        adr     x12, Lclobber
        blr     x12
        adrp    x11, _far+8@PAGE
        ldr     x0, [x11, _far+8@PAGEOFF]
        ldp     x29, x30, [sp], #16
        ret

_by_import:
        stp     x29, x30, [sp, #-16]!
        mov     x29, sp
        adrp    x9, _far@PAGE
        add     x9, x9, _far@PAGEOFF
        mov     x10, #7
        stp     x10, x10, [x9]
        stp     xzr, xzr, [x9, #16]
        bl      _getpid
        adrp    x11, _far+8@PAGE
        ldr     x0, [x11, _far+8@PAGEOFF]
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
        bl      _by_callee
        cmp     x0, #7
        mov     w0, #2
        b.ne    Lexit
        bl      _by_tail_call
        cmp     x0, #7
        mov     w0, #3
        b.ne    Lexit
        bl      _by_fall_through
        cmp     x0, #7
        mov     w0, #4
        b.ne    Lexit
        bl      _by_pointer
        cmp     x0, #7
        mov     w0, #5
        b.ne    Lexit
        bl      _by_import
        cmp     x0, #7
        mov     w0, #6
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
        .zerofill __DATA,__bss,_gap,0x200040,12
        .zerofill __DATA,__bss,_far,0x100,4
