@ A shared library for kinds.s, which has the relocations of position-independent code.
        .syntax unified
        .arch   armv7-a

        .text
        .thumb
        .globl  library_function, library_variable, library_tls
        .type   library_function, %function
library_function:
        bl      library_function        @ another module may replace it
        b.w     hidden_function
        .word   library_variable(GOT_PREL)
        .word   hidden_function(GOT_PREL)
        .word   library_tls(TLSGD)
        .word   hidden_tls(TLSGD)
        .word   hidden_tls(TLSLDM)
        .word   hidden_tls(TLSLDO)
        .word   hidden_tls(GOTTPOFF)

        .section .text.hidden, "ax"
        .arm
        .globl  hidden_function
        .hidden hidden_function
        .type   hidden_function, %function
hidden_function:
        bx      lr

        .data
        .p2align 2
        .type   library_variable, %object
library_variable:
        .word   hidden_function
        .word   library_function
        .size   library_variable, 8

        .section .tdata, "awT"
        .p2align 2
library_tls:
        .word   1
hidden_tls:
        .word   2
