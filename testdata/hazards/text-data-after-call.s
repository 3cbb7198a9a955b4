// Constants follow a call, and no data-in-code entry marks them. The callee reads them through its
// return address, and returns past them.
// expect-removed: 1
// expect-proved: 1
// origin: constructed

        .text
        .p2align 2

_inline_word:
        mov     x9, x30
        ldr     w0, [x9], #12
        mov     x30, x9
        ret

_read:  mov     x12, x30
        bl      _inline_word
        .long 0x90000000                    // reads as adrp x0, this page
        .long 0x91004000                    // add x0, x0, #16
        .long 0xd65f03c0                    // ret
        lsr     x0, x0, #24
        mov     x30, x12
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
        bl      _read
        cmp     x0, #144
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
_safe_word:
        .quad 90

        .subsections_via_symbols
