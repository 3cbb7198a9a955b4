// The Objective-C runtime has entry points, objc_retain_xN and objc_release_xN, that take
// their argument in xN. A weak definition stands in for one here, so that the call goes
// through a stub and is bound by name.
// expect-removed: 1
// expect-proved: 1
// origin: compiler

        .text
        .p2align 2

// A sequence that is safe to rewrite.
_safe:
Ls0:    adrp    x0, _safe_word@PAGE
Ls1:    ldr     x0, [x0, _safe_word@PAGEOFF]
        ret
        .loh AdrpLdr Ls0, Ls1

        .globl _objc_retain_x9
        .weak_definition _objc_retain_x9
_objc_retain_x9:
        mov     x0, x9
        ret

_retain:
        stp     x29, x30, [sp, #-16]!
        mov     x29, sp
        mov     x9, #0
        adrp    x9, _left@PAGE
        add     x9, x9, _left@PAGEOFF
        ldr     x10, [x9, #8]
        bl      _objc_retain_x9
        ldr     x0, [x0]
        ldp     x29, x30, [sp], #16
        ret

        .globl _main
_main:
        stp     x29, x30, [sp, #-16]!
        mov     x29, sp
        bl      _safe
        cmp     x0, #90
        mov     w0, #1
        b.ne    Lexit
        bl      _retain
        cmp     x0, #11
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
