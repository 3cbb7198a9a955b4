// Assembly whose case labels are ordinary symbols, so that each is listed as a function. The
// cases read scratch registers that were set before the branch.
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
        mov     x12, #0
        adrp    x12, _left@PAGE
        add     x12, x12, _left@PAGEOFF
        ldr     x1, [x12]
        adr     x10, case0
        add     x10, x10, x0, lsl #3
        br      x10
case0:  ldr     x0, [x12]
        ret
case1:  ldr     x0, [x12, #8]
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
