@ A call on a processor that has neither blx nor Thumb-2.
        .arch   armv4t
        .thumb
        .globl  _start
        .type   _start, %function
_start: bl      target
