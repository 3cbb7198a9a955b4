// A table of entry points is filled at run time, from one function's address and a list of offsets,
// as an interpreter written in assembly does. One of them lies inside a pair.
// expect-removed: 1
// expect-proved: 1
// origin: constructed

        .text
        .p2align 2

_handlers:
        adrp    x12, _left@PAGE
        ldr     x0, [x12, _left@PAGEOFF]
        mov     x12, #0
        ret

_install:
        adrp    x9, _handlers@PAGE
        add     x9, x9, _handlers@PAGEOFF
        add     x9, x9, x0
        adrp    x10, _entry@PAGE
        str     x9, [x10, _entry@PAGEOFF]
        ret

_enter: adrp    x10, _entry@PAGE
        ldr     x10, [x10, _entry@PAGEOFF]
        adrp    x12, _right@PAGE
        br      x10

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
        bl      _install
        bl      _enter
        cmp     x0, #11
        mov     w0, #1
        b.ne    Lexit
        mov     x0, #4
        bl      _install
        bl      _enter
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
_entry: .quad 0
_safe_word:
        .quad 90

        .subsections_via_symbols
