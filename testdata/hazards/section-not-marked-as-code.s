// Inline assembly puts a slow path in a section with no pure_instructions attribute, which ld64 then
// lists as data. The path reads a register that no convention passes, and branches back into a pair.
// expect-removed: 1
// expect-proved: 1
// origin: constructed
// shrink-refuses: map/ld64 image-only/ld64 image-only/lld=needs-objects
// refusal: layout

        .text
        .p2align 2

_pick:  adrp    x12, _left@PAGE
        ldr     x1, [x12, _left@PAGEOFF]
        cbz     x0, 1f
        b       _slow
1:      adrp    x12, _left@PAGE
        .alt_entry l_back
l_back: ldr     x0, [x12, _left@PAGEOFF]
        mov     x12, #0
        ret

        .section __TEXT,__slow
        .p2align 2
_slow:  add     x12, x12, #1, lsl #12
        b       l_back
        .text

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
        bl      _pick
        cmp     x0, #11
        mov     w0, #1
        b.ne    Lexit
        mov     x0, #1
        bl      _pick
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
