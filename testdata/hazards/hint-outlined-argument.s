// An outlined function carries the hint of one call site, where x0 is dead. Another site
// passes x0 to an import, which counts only as a possible read, so the hint wins.
// expect-removed: 0
// expect-proved: 0
// origin: constructed
        .text
        .p2align 2
_OUTLINED_FUNCTION_0:
L0:     adrp    x0, _s@PAGE
L1:     add     x0, x0, _s@PAGEOFF
L2:     ldr     x1, [x0, #8]
        ret
        .loh AdrpAddLdr L0, L1, L2
        .globl _main
_main:
        stp     x29, x30, [sp, #-16]!
        mov     x0, #0
        bl      _OUTLINED_FUNCTION_0
        bl      _puts
        mov     w0, #0
        ldp     x29, x30, [sp], #16
        ret
        .data
        .p2align 3
_s:     .asciz "abcdefg"
        .quad 1
        .subsections_via_symbols
