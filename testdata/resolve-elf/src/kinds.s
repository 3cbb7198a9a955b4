@ Every relocation kind that ld.lld resolves in a program. It is compared, not run.
        .syntax unified
        .arch   armv7-a

        .macro  function name
        .globl  \name
        .type   \name, %function
\name:
        .endm

@ An instruction with a relocation that the assembler would not choose for it.
        .macro  with type, symbol, instruction:vararg
        .reloc  ., \type, \symbol
        \instruction
        .endm

        .weak   absent

        .section .text.arm, "ax"
        .arm
        .fnstart
function _start
        bl      arm_function
        bl      thumb_function          @ becomes blx
        bl      odd_halfword            @ ... with the H bit
        blx     arm_function            @ becomes bl
        b       arm_function
        b       thumb_function          @ needs a veneer
        bleq    thumb_function
        bl      far_function
        bl      library_function        @ through the PLT
        bl      absent
        with    R_ARM_PLT32, arm_function, .inst 0xebfffffe
        with    R_ARM_PC24, arm_function, .inst 0xeafffffe
        with    R_ARM_V4BX, 0, bx lr
        movw    r0, #:lower16:thumb_function
        movt    r0, #:upper16:thumb_function
        movw    r0, #:lower16:(variable - 4)
        movt    r0, #:upper16:(variable - 4)
        movw    r0, #:lower16:(constant - (1f + 8))
1:      movt    r0, #:upper16:(constant - (1b + 8))
        with    R_ARM_MOVW_BREL_NC, variable, movw r0, #0
        with    R_ARM_MOVT_BREL, distant, movt r0, #0
        movw    r0, #:lower16:.Lstring
        movt    r0, #:upper16:.Lstring
        .word   _GLOBAL_OFFSET_TABLE_ - (1b + 8)
        .word   variable(GOT)
        .word   library_variable(GOT)
        .word   variable(GOTOFF)
        .word   thumb_function(GOT_PREL)
        .word   variable(TARGET2)
        .word   variable(SBREL)
        .word   thumb_function - .
        .word   local_tls(TLSGD)
        .word   library_tls(TLSGD)
        .word   local_tls(TLSLDM)
        .word   local_tls(TLSLDO)
        .word   local_tls(GOTTPOFF)
        .word   library_tls(GOTTPOFF)
        .word   local_tls(TPOFF)
        .save   {r4, lr}
        .fnend

        .section .text.thumb, "ax"
        .thumb
        .p2align 2
        .fnstart
function thumb_caller
        nop                             @ so that a blx has to round its place down
        bl      arm_function
        bl      thumb_function
        blx     thumb_function
        bl      _start
        b.w     thumb_function
        b.w     arm_function
        beq.w   thumb_function
        bl      far_function
        bl      library_function
        b.w     library_function
        bl      absent
        with    R_ARM_THM_JUMP11, thumb_function, .inst.n 0xe7fe
        with    R_ARM_THM_JUMP8, thumb_function, .inst.n 0xd0fe
        movw    r0, #:lower16:(variable + 0x7bcd)
        movt    r0, #:upper16:(variable + 0x7bcd)
        movw    r0, #:lower16:(constant - (1f + 4))
1:      movt    r0, #:upper16:(constant - (1b + 4))
        with    R_ARM_THM_MOVW_BREL_NC, variable, movw r0, #0
        with    R_ARM_THM_MOVT_BREL, distant, movt r0, #0
        .cantunwind
        .fnend

        .section .text.callees, "ax"
        .p2align 2
function thumb_function
        bx      lr
function odd_halfword
        bx      lr
        .arm
function arm_function
function __aeabi_unwind_cpp_pr0
        bx      lr

        .section .rodata.str1.1, "aMS", %progbits, 1
        .asciz  "first"
.Lstring:
        .asciz  "second"

        .section .rodata
        .p2align 2
constant:
        .word   1

        .data
        .p2align 2
        .word   0
        .globl  variable
variable:
        .word   thumb_function
        .word   variable + 8
        .word   .Lstring + 2
        .word   absent
        .word   library_variable + 4
        .word   arm_function(TARGET1)

        .bss
        .space  0x23456
distant:
        .space  4

        .section .tdata, "awT"
        .p2align 4
        .word   1
local_tls:
        .word   2
