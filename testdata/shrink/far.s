// References across a mebibyte of code, too large to commit linked: scripts/check-shrink builds it.
// Deleting code carries some adr of the header out of reach, and parts functions whose addresses
// the linker builds from one adrp.
        .text
        .p2align 2

        .macro each_number step
        .irp high, 1, 2, 3, 4, 5, 6, 7, 8
        .irp low, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9
        \step \high\low
        .endr
        .endr
        .endm

        .macro numbered number
_is_\number:
        .cfi_startproc
        mov     w0, #\number
        .fill 14, 4, 0xd503201f
        ret
        .cfi_endproc
        .endm
        each_number numbered

_filler:
        .fill 250000, 4, 0xd503201f
        ret

        .macro header
Lh\@:   adrp    x8, __mh_execute_header@PAGE
Lo\@:   add     x8, x8, __mh_execute_header@PAGEOFF
        .loh AdrpAdd Lh\@, Lo\@
        cmp     x8, x1
        cinc    w0, w0, ne
        .endm

// Counts the places that get another address for the header than x1.
_headers:
        .rept 3500
        header
        .endr
        ret

        .macro pair number
La\@:   adrp    x8, _is_10@PAGE
        add     x20, x8, _is_10@PAGEOFF
Lb\@:   adrp    x8, _is_\number@PAGE
        add     x21, x8, _is_\number@PAGEOFF
        .loh AdrpAdrp La\@, Lb\@
        mov     x8, #0
        blr     x20
        sub     w22, w0, #10
        blr     x21
        sub     w0, w0, #\number
        orr     w19, w19, w22
        orr     w19, w19, w0
        .endm

        .globl _main
_main:
        stp     x22, x21, [sp, #-48]!
        stp     x20, x19, [sp, #16]
        stp     x29, x30, [sp, #32]
        adrp    x1, _header@PAGE
        ldr     x1, [x1, _header@PAGEOFF]
        mov     w0, #0
        bl      _headers
        mov     w19, w0
        each_number pair
        cmp     w19, #0
        cset    w0, ne
        ldp     x29, x30, [sp, #32]
        ldp     x20, x19, [sp, #16]
        ldp     x22, x21, [sp], #48
        ret

        .macro load
Lp\@:   adrp    x0, _header@PAGE
Ll\@:   ldr     x0, [x0, _header@PAGEOFF]
        .loh AdrpLdr Lp\@, Ll\@
        eor     x1, x1, x0
        .endm

_deletable:
        .rept 700
        load
        .endr
        ret

        .data
        .p2align 3
_header:
        .quad __mh_execute_header

        .subsections_via_symbols
