// One function for each rewrite, and for each reason to refuse one. Each returns 7, and has a
// snapshot of its code before and after. `_far` lies beyond the reach of adr.

        .macro function name, segment=__TEXT
        .section __DATA,__cases
        .quad \name
        .section \segment,__text,regular,pure_instructions
        .p2align 2
\name:
        .endm

        .section __DATA,__cases
        .p2align 3
_cases:

function _adrp_add
La0:    adrp    x8, _seven@PAGE
La1:    add     x0, x8, _seven@PAGEOFF
        ldp     x0, x8, [x0]
        ret
        .loh AdrpAdd La0, La1

function _adrp_ldr
Lb0:    adrp    x8, _seven@PAGE
Lb1:    ldr     x0, [x8, _seven@PAGEOFF]
        ret
        .loh AdrpLdr Lb0, Lb1

function _adrp_add_ldr
Lc0:    adrp    x8, _pair@PAGE
Lc1:    add     x8, x8, _pair@PAGEOFF
Lc2:    ldr     x0, [x8, #8]
        ret
        .loh AdrpAddLdr Lc0, Lc1, Lc2

function _adrp_add_ldr_far
Ld0:    adrp    x8, _far@PAGE
Ld1:    add     x8, x8, _far@PAGEOFF
Ld2:    ldr     x0, [x8]
        add     x0, x0, #7
        ret
        .loh AdrpAddLdr Ld0, Ld1, Ld2

function _adrp_add_str
        mov     x0, #7
Le0:    adrp    x9, _seven@PAGE
Le1:    add     x9, x9, _seven@PAGEOFF
Le2:    str     x0, [x9]
        ret
        .loh AdrpAddStr Le0, Le1, Le2

function _adrp_add_str_far
Lf0:    adrp    x8, _far@PAGE
Lf1:    add     x8, x8, _far@PAGEOFF
Lf2:    str     xzr, [x8]
        mov     x0, #7
        ret
        .loh AdrpAddStr Lf0, Lf1, Lf2

function _got_import
Lg0:    adrp    x0, _getpid@GOTPAGE
Lg1:    ldr     x0, [x0, _getpid@GOTPAGEOFF]
        cmp     x0, #0
        mov     x0, #7
        csel    x0, x0, xzr, ne
        ret
        .loh AdrpLdrGot Lg0, Lg1

function _got_ldr
Lh0:    adrp    x0, _near_slot@PAGE
Lh1:    ldr     x0, [x0, _near_slot@PAGEOFF]
Lh2:    ldr     x0, [x0]
        ret
        .loh AdrpLdrGotLdr Lh0, Lh1, Lh2

function _got_str
        mov     x0, #7
Li0:    adrp    x9, _near_slot@PAGE
Li1:    ldr     x9, [x9, _near_slot@PAGEOFF]
Li2:    str     x0, [x9]
        ret
        .loh AdrpLdrGotStr Li0, Li1, Li2

function _got_ldr_far_target
Lj0:    adrp    x0, _far_slot@PAGE
Lj1:    ldr     x0, [x0, _far_slot@PAGEOFF]
Lj2:    ldr     x0, [x0]
        add     x0, x0, #7
        ret
        .loh AdrpLdrGotLdr Lj0, Lj1, Lj2

function _adrp_adrp
Lk0:    adrp    x9, _far@PAGE
        ldr     x0, [x9, _far@PAGEOFF]
Lk1:    adrp    x9, _far@PAGE
        ldr     x9, [x9, _far@PAGEOFF + 8]
        add     x0, x0, x9
        add     x0, x0, #7
        ret
        .loh AdrpAdrp Lk0, Lk1

function _page_on_every_path
        adrp    x9, _far@PAGE
        ldr     x0, [x9, _far@PAGEOFF]
        cbz     x0, 1f
        mov     x0, #0
1:      adrp    x10, _far@PAGE
        ldr     x10, [x10, _far@PAGEOFF + 8]
        add     x0, x10, #7
        ret

function _near_base
        adrp    x9, _far@PAGE
        add     x9, x9, _far@PAGEOFF
        adrp    x10, (_far + 0xff0)@PAGE
        add     x10, x10, (_far + 0xff0)@PAGEOFF
        sub     x0, x10, x9
        sub     x0, x0, #0xff0 - 7
        ret

function _near_base_dies_at_call
        stp     x29, x30, [sp, #-16]!
        adrp    x9, _far@PAGE
        ldr     x0, [x9, _far@PAGEOFF]
        bl      _getpid
        adrp    x9, _far@PAGE
        ldr     x0, [x9, _far@PAGEOFF]
        add     x0, x0, #7
        ldp     x29, x30, [sp], #16
        ret

function _two_pages_one_user
        cbz     x0, 1f
        adrp    x9, _seven@PAGE
        b       2f
1:      adrp    x9, _seven@PAGE
2:      ldr     x0, [x9, _seven@PAGEOFF]
        ret

function _vouched_by_hint
        stp     x29, x30, [sp, #-32]!
Ll0:    adrp    x1, _seven@PAGE
Ll1:    ldr     x0, [x1, _seven@PAGEOFF]
        str     x0, [sp, #16]
        bl      _getpid
        ldr     x0, [sp, #16]
        ldp     x29, x30, [sp], #32
        ret
        .loh AdrpLdr Ll0, Ll1

function _hint_overruled
Lm0:    adrp    x9, _seven@PAGE
Lm1:    ldr     x0, [x9, _seven@PAGEOFF]
        and     x9, x9, #0xfff
        add     x0, x0, x9
        ret
        .loh AdrpLdr Lm0, Lm1

// This segment follows `_gap`, so neither the slot nor its target is in reach.
function _got_ldr_far_slot, __FAR
Ln0:    adrp    x0, _near_slot@PAGE
Ln1:    ldr     x0, [x0, _near_slot@PAGEOFF]
Ln2:    ldr     x0, [x0]
        ret
        .loh AdrpLdrGotLdr Ln0, Ln1, Ln2

        .text
        .globl _main
_main:
        stp     x29, x30, [sp, #-32]!
        stp     x19, x20, [sp, #16]
        adrp    x19, _cases@PAGE
        add     x19, x19, _cases@PAGEOFF
        mov     x20, #0
1:      ldr     x9, [x19, x20, lsl #3]
        mov     x0, #0
        cbz     x9, 2f
        add     x20, x20, #1
        blr     x9
        cmp     x0, #7
        b.eq    1b
        mov     x0, x20
2:      ldp     x19, x20, [sp, #16]
        ldp     x29, x30, [sp], #32
        ret

        .section __DATA,__cases
        .quad 0

        .data
        .p2align 4
_pair:  .quad 1
_seven: .quad 7, 0

// Linkers relax a GOT load of a local symbol, so these constant slots are written out.
        .section __DATA_CONST,__slots,non_lazy_symbol_pointers
        .p2align 3
_near_slot:
        .quad _seven
_far_slot:
        .quad _far

        .zerofill __DATA,__bss,_gap,0x200040,12
        .zerofill __DATA,__bss,_far,0x1000,3
