// A module hashes its own code as Go's FIPS module does: its bounds are pointers in a
// structure that begins with a magic string.
// expect-removed: 0
// origin: constructed
// shrink-refuses: map image-only
// refusal: passed-through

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
        adrp    x8, _info@PAGE
        add     x8, x8, _info@PAGEOFF
        ldp     x0, x1, [x8, #56]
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

        .section __DATA,__go_fipsinfo
        .p2align 5
_info:  .ascii "\377 Go fipsinfo \377\0"
        .space 32
        .quad _info, _module_start, _module_end
        .space 48
