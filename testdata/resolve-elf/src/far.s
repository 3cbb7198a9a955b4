@ Calls and jumps across 40 MiB, from and to both instruction sets. Exits with 0 if each arrives.
        .syntax unified
        .arch   armv7-a

        .macro  function name, set
        .\set
        .p2align 2
        .globl  \name
        .type   \name, %function
\name:
        .endm

        .section .text.near, "ax"
function _start, arm
        mov     r0, #4
        bl      far_arm
        bl      far_thumb
        b       near_thumb
function near_thumb, thumb
        bl      far_arm
        bl      far_thumb
        cmp     r0, r0
        beq.w   far_exit
        udf     #0

        .section .text.gap, "ax"
        .space  40 << 20

        .section .text.far, "ax"
function far_arm, arm
        sub     r0, #1
        bx      lr
function far_thumb, thumb
        subs    r0, #1
        bx      lr
function far_exit, arm
        mov     r7, #1
        svc     #0
