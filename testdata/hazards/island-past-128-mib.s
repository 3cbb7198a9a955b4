// The linker itself adds branch islands, on a call and on a tail call to an outlined function
// that reads x9 and leaves a page in x10.
// expect-removed: 0
// origin: compiler
// large: 136 MiB

        .text
        .p2align 2

// A sequence that is safe to rewrite.
_safe:
Ls0:    adrp    x0, _safe_word@PAGE
Ls1:    ldr     x0, [x0, _safe_word@PAGEOFF]
        ret
        .loh AdrpLdr Ls0, Ls1

_far_call:
        stp     x29, x30, [sp, #-16]!
        mov     x29, sp
        adrp    x9, _left@PAGE
        ldr     x11, [x9, _left@PAGEOFF]
        adrp    x16, _right@PAGE
        ldr     x12, [x16, _right@PAGEOFF]
        bl      _outlined
        adrp    x16, _right@PAGE
        ldr     x9, [x16, _right@PAGEOFF]
        ldr     x10, [x10, _left@PAGEOFF]
        add     x0, x0, x9
        add     x0, x0, x10
        ldp     x29, x30, [sp], #16
        ret

_far_tail_call:
        adrp    x9, _left@PAGE
        ldr     x11, [x9, _left@PAGEOFF]
        b       _outlined

_filler0:
        ret
        .space 0x1100000

_filler1:
        ret
        .space 0x1100000

_filler2:
        ret
        .space 0x1100000

_filler3:
        ret
        .space 0x1100000

_filler4:
        ret
        .space 0x1100000

_filler5:
        ret
        .space 0x1100000

_filler6:
        ret
        .space 0x1100000

_filler7:
        ret
        .space 0x1100000

_outlined:
        adrp    x10, _left@PAGE
        ldr     x12, [x10, _left@PAGEOFF]
        ldr     x0, [x9, _near@PAGEOFF]
        ret

        .globl _main
_main:
        stp     x29, x30, [sp, #-16]!
        mov     x29, sp
        bl      _safe
        cmp     x0, #90
        mov     w0, #1
        b.ne    Lexit
        bl      _far_call
        cmp     x0, #45
        mov     w0, #2
        b.ne    Lexit
        bl      _far_tail_call
        cmp     x0, #12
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

        .subsections_via_symbols
