// The entries of a jump table count from the table, as older compilers wrote them, so the
// function takes no address inside itself. The target was hoisted out of a loop and spilled,
// so br takes it whole from memory. One case reads a page that was made before the branch.
// expect-removed: 1
// expect-proved: 1
// origin: constructed
// shrink-refuses: image-only
// refusal: code

        .text
        .p2align 2

// A sequence that is safe to rewrite.
_safe:
Ls0:    adrp    x0, _safe_word@PAGE
Ls1:    ldr     x0, [x0, _safe_word@PAGEOFF]
        ret
        .loh AdrpLdr Ls0, Ls1

_dispatch:
        sub     sp, sp, #16
        adrp    x9, Ltable@PAGE
        add     x9, x9, Ltable@PAGEOFF
        ldrsw   x10, [x9, x0, lsl #2]
        add     x10, x10, x9
        str     x10, [sp]
        mov     x12, #0
        adrp    x12, _left@PAGE
        ldr     x0, [x12, _left@PAGEOFF]
        ldr     x10, [sp]
        add     sp, sp, #16
        br      x10
La:     ret
Lb:     ldr     x0, [x12, _near@PAGEOFF]
        ret

        .const
        .p2align 2
Ltable: .long La - Ltable, Lb - Ltable
        .text

        .globl _main
_main:
        stp     x29, x30, [sp, #-16]!
        mov     x29, sp
        bl      _safe
        cmp     x0, #90
        mov     w0, #1
        b.ne    Lexit
        mov     x0, #0
        bl      _dispatch
        cmp     x0, #11
        mov     w0, #2
        b.ne    Lexit
        mov     x0, #1
        bl      _dispatch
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
