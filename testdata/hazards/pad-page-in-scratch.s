// A page stays in x9 across a call to a preserve_most function, for the landing pad alone. The
// callee is a weak definition, so the call goes through a stub, as one to an import does.
// expect-removed: 1
// expect-proved: 1
// origin: compiler
// link: -lc++

        .text
        .p2align 2

// A sequence that is safe to rewrite.
_safe:
Ls0:    adrp    x0, _safe_word@PAGE
Ls1:    ldr     x0, [x0, _safe_word@PAGEOFF]
        ret
        .loh AdrpLdr Ls0, Ls1

        .globl _throw
        .weak_definition _throw
_throw:
        .cfi_startproc
        stp     x10, x9, [sp, #-32]!
        stp     x29, x30, [sp, #16]
        add     x29, sp, #16
        .cfi_def_cfa w29, 16
        .cfi_offset w30, -8
        .cfi_offset w29, -16
        .cfi_offset w9, -24
        .cfi_offset w10, -32
        mov     w0, #4
        bl      ___cxa_allocate_exception
        adrp    x1, __ZTIi@GOTPAGE
        ldr     x1, [x1, __ZTIi@GOTPAGEOFF]
        mov     x2, #0
        bl      ___cxa_throw
        .cfi_endproc

_nothing:
        ret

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
        mov     x9, #0
        adrp    x9, _left@PAGE
        ldr     x20, [x9, _left@PAGEOFF]
Ltry:   bl      _throw
        mov     x9, #0
        mov     x0, #0
        b       Lreturn
Lpad:   bl      _nothing                    // as a destructor of the same kind would
        ldr     x0, [x9, _near@PAGEOFF]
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
        bl      _catch
        cmp     x0, #23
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
