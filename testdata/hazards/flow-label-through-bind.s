// A weak function's table of labels is made of binds with an addend, not of rebases. The second
// label is reached with x9 empty, so its adrp is no repeat of the first.
// expect-removed: 0
// origin: compiler
// link: -fixup_chains

        .text
        .p2align 2

        .globl _goto
        .weak_definition _goto
_goto:
        adrp    x8, _labels@PAGE
        add     x8, x8, _labels@PAGEOFF
        ldr     x8, [x8, x0, lsl #3]
        mov     x9, #0
        cbz     x0, Lfirst
        br      x8
Lfirst: adrp    x9, _far@PAGE
        ldr     x0, [x9, _far@PAGEOFF]
Lsecond:
        adrp    x9, _far@PAGE
        ldr     x0, [x9, _far@PAGEOFF]
        ret

        .globl _main
_main:
        mov     x0, #1
        b       _goto

        .data
        .p2align 3
_labels:
        .quad Lfirst, Lsecond

        .zerofill __DATA,__bss,_gap,0x200000,4      // what follows is out of adr's reach
        .zerofill __DATA,__bss,_far,8,3

        .subsections_via_symbols
