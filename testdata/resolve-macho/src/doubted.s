// A hint that the planner believes and the verifier does not, since only one trusts `abort` never to return.
// Another is beyond doubt. With GO, the image looks like one that the optimiser must leave alone.
        .text
        .p2align 2
        .globl _main
_main:
Lp0:    adrp    x0, _seven@PAGE
Lp1:    ldr     x0, [x0, _seven@PAGEOFF]
        ret
        .loh AdrpLdr Lp0, Lp1

        .globl _doubted
_doubted:
        stp     x19, x30, [sp, #-16]!
Lq0:    adrp    x19, _seven@PAGE
Lq1:    ldr     x0, [x19, _seven@PAGEOFF]
        bl      _abort
        ldr     x0, [x19, _seven@PAGEOFF]
        ldp     x19, x30, [sp], #16
        ret
        .loh AdrpLdr Lq0, Lq1

        .data
        .p2align 3
_seven: .quad   7

#ifdef GO
        .section __TEXT,__gopclntab
        .long   0
#endif
        .subsections_via_symbols
