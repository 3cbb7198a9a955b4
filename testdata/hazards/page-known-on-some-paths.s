// A second adrp of a far page is redundant on one path only: past a branch, round a loop, or
// at a function that is also called directly.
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

_branch:
        mov     x9, #0
        cbz     x0, Ljoin
        adrp    x9, _far@PAGE
        str     xzr, [x9, _far@PAGEOFF]
Ljoin:  adrp    x9, _far@PAGE
        ldr     x0, [x9, _far@PAGEOFF]
        ret

_loop:  adrp    x9, _far@PAGE
        str     xzr, [x9, _far@PAGEOFF]
Lloop:  adrp    x9, _far@PAGE
        ldr     x9, [x9, _far@PAGEOFF]
        subs    x0, x0, #1
        b.ne    Lloop
        mov     x0, x9
        ret

_first: adrp    x9, _far@PAGE
        str     xzr, [x9, _far@PAGEOFF]
Lsecond:
        adrp    x9, _far@PAGE
        ldr     x0, [x9, _far@PAGEOFF]
        ret

_second:
        stp     x29, x30, [sp, #-16]!
        mov     x29, sp
        mov     x9, #0
        bl      Lsecond
        ldp     x29, x30, [sp], #16
        ret

// Here it is redundant on both paths.
_both:  adrp    x9, _far@PAGE
        cbz     x0, Lboth
        str     xzr, [x9, _far@PAGEOFF]
Lboth:  adrp    x9, _far@PAGE
        ldr     x0, [x9, _far@PAGEOFF]
        ret

        .globl _main
_main:
        stp     x29, x30, [sp, #-16]!
        mov     x29, sp
        bl      _safe
        cmp     x0, #90
        mov     w0, #1
        b.ne    Lexit
        mov     x0, #0
        bl      _branch
        cmp     x0, #0
        mov     w0, #2
        b.ne    Lexit
        mov     x0, #1
        bl      _branch
        cmp     x0, #0
        mov     w0, #3
        b.ne    Lexit
        mov     x0, #3
        bl      _loop
        cmp     x0, #0
        mov     w0, #4
        b.ne    Lexit
        bl      _first
        cmp     x0, #0
        mov     w0, #5
        b.ne    Lexit
        bl      _second
        cmp     x0, #0
        mov     w0, #6
        b.ne    Lexit
        mov     x0, #1
        bl      _both
        cmp     x0, #0
        mov     w0, #7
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
        .zerofill __DATA,__bss,_gap,0x200000,12
        .zerofill __DATA,__bss,_far,0x100,12
