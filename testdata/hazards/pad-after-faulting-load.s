// Under -fnon-call-exceptions a load may throw. A page is read again only in that load's landing
// pad, and its register is overwritten before any call.
// expect-removed: 1
// expect-proved: 1
// expect-at-most: 1
// origin: constructed
// link: -lc++

        .text
        .p2align 2

// A sequence that is safe to rewrite.
_safe:
Ls0:    adrp    x0, _safe_word@PAGE
Ls1:    ldr     x0, [x0, _safe_word@PAGEOFF]
        ret
        .loh AdrpLdr Ls0, Ls1

_catch:
Lstart:
        .cfi_startproc
        .cfi_personality 155, ___gxx_personality_v0
        .cfi_lsda 16, Llsda
        stp     x20, x19, [sp, #-32]!
        stp     x29, x30, [sp, #16]
        add     x29, sp, #16
        .cfi_def_cfa w29, 16
        .cfi_offset w30, -8
        .cfi_offset w29, -16
        .cfi_offset w19, -24
        .cfi_offset w20, -32
        adrp    x19, _left@PAGE
        ldr     x20, [x19, _left@PAGEOFF]
Ltry:   ldr     x0, [x0]
        mov     x19, #0
        b       Lreturn
Lpad:   ldr     x0, [x19, _near@PAGEOFF]
        add     x0, x0, x20
Lreturn:
        ldp     x29, x30, [sp, #16]
        ldp     x20, x19, [sp], #32
        ret
        .cfi_endproc

        .section __TEXT,__gcc_except_tab
        .p2align 2
GCC_except_table0:
Llsda:  .byte 255, 155                      // no landing pad base, and indirect types
        .uleb128 Ltypes - Lsites
Lsites: .byte 1
        .uleb128 Lactions - Lsite
Lsite:  .uleb128 Ltry - Lstart, 4, Lpad - Lstart, 1
Lactions:
        .byte 1, 0
        .p2align 2
        .long 0                             // catch (...)
Ltypes:

        .text

        .globl _main
_main:
        stp     x29, x30, [sp, #-16]!
        mov     x29, sp
        bl      _safe
        cmp     x0, #90
        mov     w0, #1
        b.ne    Lexit
        mov     x0, sp
        bl      _catch
        ldr     x1, [sp]
        cmp     x0, x1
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
_left:  .quad 11
_near:  .quad 12
        .p2align 12
        .space 0x48
_right: .quad 22                            // same page offset as _left, next page
        .quad 23

        .subsections_via_symbols
