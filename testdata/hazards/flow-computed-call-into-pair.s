// A function calls a place in itself that it computes, as unrolled assembly does, and so skips an adrp.
// expect-removed: 1
// expect-proved: 1
// origin: constructed
// shrink-refuses: image-only
// refusal: code

        .text
        .p2align 2

_skip:  mov     x13, x30
        adrp    x12, _right@PAGE
        adr     x9, Lrun
        add     x9, x9, x0, lsl #2
        cbz     x0, Lwhole
        blr     x9
        mov     x30, x13
        ret
Lwhole: mov     x0, #0
Lrun:   adrp    x12, _left@PAGE
        ldr     x0, [x12, _left@PAGEOFF]
        mov     x12, #0
        ret

// A sequence that is safe to rewrite.
_safe:
Ls0:    adrp    x0, _safe_word@PAGE
Ls1:    ldr     x0, [x0, _safe_word@PAGEOFF]
        ret
        .loh AdrpLdr Ls0, Ls1

        .globl _main
_main:
        stp     x29, x30, [sp, #-16]!
        mov     x29, sp
        mov     x0, #0
        bl      _skip
        cmp     x0, #11
        mov     w0, #1
        b.ne    Lexit
        mov     x0, #1
        bl      _skip
        cmp     x0, #22
        mov     w0, #2
        b.ne    Lexit
        bl      _safe
        cmp     x0, #90
        mov     w0, #9
        b.ne    Lexit
        mov     w0, #0
Lexit:
        ldp     x29, x30, [sp], #16
        ret

        .data
        .p2align 12
        .space 0x48
_left:  .quad 11
        .p2align 12
        .space 0x48
_right: .quad 22                            // same page offset as _left, next page
_safe_word:
        .quad 90

        .subsections_via_symbols
