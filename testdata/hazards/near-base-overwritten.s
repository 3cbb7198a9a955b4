// x9 holds an address beside a far target, and is then changed in a way that is easy to miss.
// It is no longer a base for that target. In the first function it is left alone, and the
// second adrp can go.
// expect-removed: 1
// expect-proved: 2
// origin: constructed

        .text
        .p2align 2

// A sequence that is safe to rewrite.
_safe:
Ls0:    adrp    x0, _safe_word@PAGE
Ls1:    ldr     x0, [x0, _safe_word@PAGEOFF]
        ret
        .loh AdrpLdr Ls0, Ls1

_intact:
        stp     x29, x30, [sp, #-16]!
        mov     x29, sp
        adrp    x9, _far@PAGE
        add     x9, x9, _far@PAGEOFF
        mov     x10, #7
        stp     x10, x10, [x9]
        stp     xzr, xzr, [x9, #16]
        mov     x12, #0
        adrp    x11, _far+8@PAGE
        ldr     x0, [x11, _far+8@PAGEOFF]
        ldp     x29, x30, [sp], #16
        ret

_post_index:
        stp     x29, x30, [sp, #-16]!
        mov     x29, sp
        adrp    x9, _far@PAGE
        add     x9, x9, _far@PAGEOFF
        mov     x10, #7
        stp     x10, x10, [x9]
        stp     xzr, xzr, [x9, #16]
        ldr     x12, [x9], #16
        adrp    x11, _far+8@PAGE
        ldr     x0, [x11, _far+8@PAGEOFF]
        ldp     x29, x30, [sp], #16
        ret

_pair_writeback:
        stp     x29, x30, [sp, #-16]!
        mov     x29, sp
        adrp    x9, _far@PAGE
        add     x9, x9, _far@PAGEOFF
        mov     x10, #7
        stp     x10, x10, [x9]
        stp     xzr, xzr, [x9, #16]
        ldp     x12, x13, [x9, #16]!
        adrp    x11, _far+8@PAGE
        ldr     x0, [x11, _far+8@PAGEOFF]
        ldp     x29, x30, [sp], #16
        ret

_vector_writeback:
        stp     x29, x30, [sp, #-16]!
        mov     x29, sp
        adrp    x9, _far@PAGE
        add     x9, x9, _far@PAGEOFF
        mov     x10, #7
        stp     x10, x10, [x9]
        stp     xzr, xzr, [x9, #16]
        ld1     {v0.2d}, [x9], #16
        adrp    x11, _far+8@PAGE
        ldr     x0, [x11, _far+8@PAGEOFF]
        ldp     x29, x30, [sp], #16
        ret

_truncated:
        stp     x29, x30, [sp, #-16]!
        mov     x29, sp
        adrp    x9, _far@PAGE
        add     x9, x9, _far@PAGEOFF
        mov     x10, #7
        stp     x10, x10, [x9]
        stp     xzr, xzr, [x9, #16]
        mov     w9, w9
        adrp    x11, _far+8@PAGE
        ldr     x0, [x11, _far+8@PAGEOFF]
        ldp     x29, x30, [sp], #16
        ret

_patched:
        stp     x29, x30, [sp, #-16]!
        mov     x29, sp
        adrp    x9, _far@PAGE
        add     x9, x9, _far@PAGEOFF
        mov     x10, #7
        stp     x10, x10, [x9]
        stp     xzr, xzr, [x9, #16]
        movk    x9, #0x10
        adrp    x11, _far+8@PAGE
        ldr     x0, [x11, _far+8@PAGEOFF]
        ldp     x29, x30, [sp], #16
        ret

_from_vector:
        stp     x29, x30, [sp, #-16]!
        mov     x29, sp
        adrp    x9, _far@PAGE
        add     x9, x9, _far@PAGEOFF
        mov     x10, #7
        stp     x10, x10, [x9]
        stp     xzr, xzr, [x9, #16]
        movi    d0, #0
        fmov    x9, d0
        adrp    x11, _far+8@PAGE
        ldr     x0, [x11, _far+8@PAGEOFF]
        ldp     x29, x30, [sp], #16
        ret

_second_of_pair:
        stp     x29, x30, [sp, #-16]!
        mov     x29, sp
        adrp    x9, _far@PAGE
        add     x9, x9, _far@PAGEOFF
        mov     x10, #7
        stp     x10, x10, [x9]
        stp     xzr, xzr, [x9, #16]
        ldp     x12, x9, [x9]
        adrp    x11, _far+8@PAGE
        ldr     x0, [x11, _far+8@PAGEOFF]
        ldp     x29, x30, [sp], #16
        ret

_swapped:
        stp     x29, x30, [sp, #-16]!
        mov     x29, sp
        adrp    x9, _far@PAGE
        add     x9, x9, _far@PAGEOFF
        mov     x10, #7
        stp     x10, x10, [x9]
        stp     xzr, xzr, [x9, #16]
        add     x12, x9, #16
        cas     x9, x10, [x12]
        adrp    x11, _far+8@PAGE
        ldr     x0, [x11, _far+8@PAGEOFF]
        ldp     x29, x30, [sp], #16
        ret

_selected:
        stp     x29, x30, [sp, #-16]!
        mov     x29, sp
        adrp    x9, _far@PAGE
        add     x9, x9, _far@PAGEOFF
        mov     x10, #7
        stp     x10, x10, [x9]
        stp     xzr, xzr, [x9, #16]
        cmp     x10, #7
        csel    x9, xzr, x9, eq
        adrp    x11, _far+8@PAGE
        ldr     x0, [x11, _far+8@PAGEOFF]
        ldp     x29, x30, [sp], #16
        ret

_one_path:
        stp     x29, x30, [sp, #-16]!
        mov     x29, sp
        adrp    x9, _far@PAGE
        add     x9, x9, _far@PAGEOFF
        mov     x10, #7
        stp     x10, x10, [x9]
        stp     xzr, xzr, [x9, #16]
        cbz     x10, Lskip
        add     x9, x9, #16
Lskip:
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
        bl      _intact
        cmp     x0, #7
        mov     w0, #2
        b.ne    Lexit
        bl      _post_index
        cmp     x0, #7
        mov     w0, #3
        b.ne    Lexit
        bl      _pair_writeback
        cmp     x0, #7
        mov     w0, #4
        b.ne    Lexit
        bl      _vector_writeback
        cmp     x0, #7
        mov     w0, #5
        b.ne    Lexit
        bl      _truncated
        cmp     x0, #7
        mov     w0, #6
        b.ne    Lexit
        bl      _patched
        cmp     x0, #7
        mov     w0, #7
        b.ne    Lexit
        bl      _from_vector
        cmp     x0, #7
        mov     w0, #8
        b.ne    Lexit
        bl      _second_of_pair
        cmp     x0, #7
        mov     w0, #9
        b.ne    Lexit
        bl      _swapped
        cmp     x0, #7
        mov     w0, #10
        b.ne    Lexit
        bl      _selected
        cmp     x0, #7
        mov     w0, #11
        b.ne    Lexit
        bl      _one_path
        cmp     x0, #7
        mov     w0, #12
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

        .subsections_via_symbols
