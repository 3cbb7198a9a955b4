// Constants in __text read as a pair, and no data-in-code entry marks them. They follow a call
// that never returns, and are read by literal loads.
// expect-removed: 1
// expect-proved: 1
// shrink-refuses: image-only
// refusal: needs-objects
// origin: constructed

        .text
        .p2align 2

// A sequence that is safe to rewrite.
_safe:
Ls0:    adrp    x0, _safe_word@PAGE
Ls1:    ldr     x0, [x0, _safe_word@PAGEOFF]
        ret
        .loh AdrpLdr Ls0, Ls1

_fail:  brk     #1

_read:  ldr     w0, Ldata
        ldr     w1, Ldata + 4
        add     w0, w0, w1
        sub     w0, w0, #4, lsl #12
        eor     w0, w0, #0x20000000
        eor     w0, w0, #0x01000000
        cbnz    x30, Ldone
        bl      _fail
Ldata:  .long 0x90000000                    // reads as adrp x0, this page
        .long 0x91004000                    // add x0, x0, #16
        .long 0xd65f03c0                    // ret
Ldone:  ret

        .globl _main
_main:
        stp     x29, x30, [sp, #-16]!
        mov     x29, sp
        bl      _safe
        cmp     x0, #90
        mov     w0, #1
        b.ne    Lexit
        bl      _read
        cmp     x0, #0
        mov     w0, #2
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
