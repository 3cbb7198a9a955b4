// Assembled twice and joined by `ld -r`, which gives one object two of each local name.
        .text
        .p2align 2
        .globl USER
USER:
        adrp    x0, _counter@PAGE
        add     x0, x0, _counter@PAGEOFF
        ret

        .zerofill __DATA,__bss,_counter,32,2

#ifndef WHOLE
        .subsections_via_symbols
#endif
