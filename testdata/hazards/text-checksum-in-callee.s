// A module hashes its own code, with no marker symbols to go by. Its bounds are passed to the
// function that reads it, and the pair lies in a later function than the first bound.
// expect-removed: 0
// origin: constructed
// shrink-refuses: map image-only
// refusal: self-hashing

        .text
        .p2align 2

// A sequence that is safe to rewrite.
_safe:
Ls0:    adrp    x0, _safe_word@PAGE
Ls1:    ldr     x0, [x0, _safe_word@PAGEOFF]
        ret
        .loh AdrpLdr Ls0, Ls1

_hash:  mov     w2, #0
Lmix:   ldr     w10, [x0], #4
        eor     w2, w10, w2, ror #5
        cmp     x0, x1
        b.lo    Lmix
        adrp    x8, _stored_hash@PAGE
        ldr     w8, [x8, _stored_hash@PAGEOFF]
        eor     w0, w2, w8
        ret

_verify:
        adrp    x0, _module_start@PAGE
        add     x0, x0, _module_start@PAGEOFF
        adrp    x1, _module_end@PAGE
        add     x1, x1, _module_end@PAGEOFF
        b       _hash

        .p2align 12                         // makes the module's bytes the same in every link
_module_start:
        ret
_module_function:
        .inst 0x90000000                    // adrp x0, this page
        add     x0, x0, #12
        and     x0, x0, #0xfff
        ret
_module_end:
        ret

        .globl _main
_main:
        stp     x29, x30, [sp, #-16]!
        mov     x29, sp
        bl      _safe
        cmp     x0, #90
        mov     w0, #1
        b.ne    Lexit
        bl      _module_function
        cmp     x0, #12
        mov     w0, #2
        b.ne    Lexit
        bl      _verify
        cmp     x0, #0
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
_stored_hash:
        .long 0x22d46fc9

        .cstring
        .asciz "FIPS integrity test failed.\n"
