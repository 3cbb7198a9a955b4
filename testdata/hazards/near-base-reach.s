// Far targets lie at the limits of each form from a known base: 4095 bytes either way for add
// and sub, and 256 below for a load. A load that is not aligned from the base has no scaled
// form.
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

_distances:
        adrp    x9, _far+8192@PAGE
        add     x9, x9, _far+8192@PAGEOFF
        mov     x0, #0
        adrp    x10, _far+12287@PAGE
        add     x10, x10, _far+12287@PAGEOFF
        sub     x10, x10, x9
        add     x0, x0, x10
        adrp    x10, _far+12289@PAGE
        add     x10, x10, _far+12289@PAGEOFF
        sub     x10, x10, x9
        add     x0, x0, x10
        adrp    x10, _far+4097@PAGE
        add     x10, x10, _far+4097@PAGEOFF
        sub     x10, x10, x9
        add     x0, x0, x10
        adrp    x10, _far+4092@PAGE
        add     x10, x10, _far+4092@PAGEOFF
        sub     x10, x10, x9
        add     x0, x0, x10
        neg     x0, x0
        ret

_loads:
        adrp    x9, _far+8193@PAGE
        add     x9, x9, _far+8193@PAGEOFF
        mov     x0, #0
        mov     x12, #5
        mov     x11, #-257
        str     x12, [x9, x11]
        adrp    x10, _far+7936@PAGE
        ldr     x10, [x10, _far+7936@PAGEOFF]
        add     x0, x0, x10
        mov     x11, #-249
        str     x12, [x9, x11]
        adrp    x10, _far+7944@PAGE
        ldr     x10, [x10, _far+7944@PAGEOFF]
        add     x0, x0, x10
        mov     x11, #255
        str     x12, [x9, x11]
        adrp    x10, _far+8448@PAGE
        ldr     x10, [x10, _far+8448@PAGEOFF]
        add     x0, x0, x10
        mov     x11, #263
        str     x12, [x9, x11]
        adrp    x10, _far+8456@PAGE
        ldr     x10, [x10, _far+8456@PAGEOFF]
        add     x0, x0, x10
        ret

        .globl _main
_main:
        stp     x29, x30, [sp, #-16]!
        mov     x29, sp
        bl      _safe
        cmp     x0, #90
        mov     w0, #1
        b.ne    Lexit
        bl      _distances
        cmp     x0, #3
        mov     w0, #2
        b.ne    Lexit
        bl      _loads
        cmp     x0, #20
        mov     w0, #3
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
        .zerofill __DATA,__bss,_far,0x4000,4

        .subsections_via_symbols
