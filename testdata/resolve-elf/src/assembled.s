@ The kinds that ld.lld does not resolve. With RESOLVED set, the assembler fills the same fields.
        .syntax unified
        .arch   armv7-a

        .macro  either type, symbol, blank, resolved
        .ifdef  RESOLVED
        \resolved
        .else
        .reloc  ., \type, \symbol
        \blank
        .endif
        .endm

        .ifdef  RESOLVED
        .set    small, 0x42
        .endif

        .text
        .arm
start:  either  R_ARM_MOVW_BREL, far, "movw r0, #0", "movw r0, #:lower16:(far - start)"
        .thumb
        either  R_ARM_THM_MOVW_BREL, far, "movw r0, #0", "movw r0, #:lower16:(far - start)"
        either  R_ARM_THM_JUMP6, near, ".inst.n 0xb3f0", "cbz r0, near"
        either  R_ARM_ABS16, small, ".short 0x1200", ".short 0x1200 + small"
        either  R_ARM_ABS8, small, ".byte -2", ".byte small - 2"
        .space  0x57
near:   .space  0x1a00
far:    nop
