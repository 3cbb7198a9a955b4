// Calls go through both shapes of branch island, lld's and ld64's, to an outlined function
// that reads x9. lld's overwrites x16, so a page there does not survive the call.
// expect-removed: 1
// expect-proved: 1
// origin: compiler

        .text
        .p2align 2

// A sequence that is safe to rewrite.
_safe:
Ls0:    adrp    x0, _safe_word@PAGE
Ls1:    ldr     x0, [x0, _safe_word@PAGEOFF]
        ret
        .loh AdrpLdr Ls0, Ls1

_outlined:
        ldr     x0, [x9, _near@PAGEOFF]
        ret

_island_lld:
        adrp    x16, _outlined@PAGE
        add     x16, x16, _outlined@PAGEOFF
        br      x16

_island_ld64:
        b       _outlined

_through_lld:
        stp     x29, x30, [sp, #-16]!
        mov     x29, sp
        adrp    x9, _left@PAGE
        ldr     x10, [x9, _left@PAGEOFF]
        adrp    x16, _far@PAGE
        str     x10, [x16, _far@PAGEOFF]
        bl      _island_lld
        adrp    x16, _far@PAGE
        ldr     x9, [x16, _far@PAGEOFF]
        add     x0, x0, x9
        ldp     x29, x30, [sp], #16
        ret

_through_ld64:
        stp     x29, x30, [sp, #-16]!
        mov     x29, sp
        adrp    x9, _left@PAGE
        ldr     x10, [x9, _left@PAGEOFF]
        adrp    x16, _far@PAGE
        str     x10, [x16, _far@PAGEOFF]
        bl      _island_ld64
        adrp    x16, _far@PAGE
        ldr     x9, [x16, _far@PAGEOFF]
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
        bl      _through_lld
        cmp     x0, #23
        mov     w0, #2
        b.ne    Lexit
        bl      _through_ld64
        cmp     x0, #23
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
_left:  .quad 11
_near:  .quad 12
        .p2align 12
        .space 0x48
_right: .quad 22                            // same page offset as _left, next page
        .quad 23
        .zerofill __DATA,__bss,_gap,0x200000,12
        .zerofill __DATA,__bss,_far,0x100,12

        .subsections_via_symbols
