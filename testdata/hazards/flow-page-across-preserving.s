// The linker drops the second `adrp`, since the constant and the function share a page. That page then stays in a
// caller-saved register across a callee with a frame, which keeps it as a `preserve_most` function does.
// expect-removed: 0
// expect-proved: 0
// shrink-refuses: hinted-image-only
// refusal: code
// origin: compiler

        .text
        .p2align 2

_first:
        mov     w0, #1
        ret

// This is folded, so that the functions after it move.
_copy_of_first:
        mov     w0, #1
        ret

_wanted:
        mov     w0, #0
        ret

_preserving:
        stp     x29, x30, [sp, #-16]!
        ldp     x29, x30, [sp], #16
        ret

        .globl _main
_main:
        stp     x29, x30, [sp, #-16]!
        mov     x29, sp
        bl      _first
        bl      _copy_of_first
Ldata:  adrp    x10, _constant@PAGE
        ldrb    w1, [x10, _constant@PAGEOFF]
        bl      _preserving
Lretry: cbnz    xzr, Lretry                 // inline assembly may branch within the compiler's block
Lcode:  adrp    x10, _wanted@PAGE
        add     x10, x10, _wanted@PAGEOFF
        blr     x10
        ldp     x29, x30, [sp], #16
        ret
        .loh AdrpAdrp Ldata, Lcode

        .section __TEXT,__const
_constant:
        .byte 7

        .subsections_via_symbols
