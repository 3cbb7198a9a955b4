// A helper branches to a function pointer, and passes on an address in x9, as preserve_none and OCaml
// do with a long list of arguments. The caller also loads through that address.
// expect-removed: 1
// expect-proved: 1
// origin: constructed

        .text
        .p2align 2

_apply: br      x1

_callback:
        ldr     x0, [x9]
        ret

_call:  stp     x29, x30, [sp, #-16]!
        adrp    x1, _pointer@PAGE
        ldr     x1, [x1, _pointer@PAGEOFF]
        mov     x9, #0
        adrp    x9, _word@PAGE
        add     x9, x9, _word@PAGEOFF
        ldr     x2, [x9]
        bl      _apply
        mov     x9, #0
        ldp     x29, x30, [sp], #16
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
        bl      _call
        cmp     x0, #11
        mov     w0, #1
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
        .p2align 3
_word:  .quad 11
_pointer:
        .quad _callback
_safe_word:
        .quad 90

        .subsections_via_symbols
