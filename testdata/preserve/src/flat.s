// Exports what a linker merges, and refers to it. A flat namespace binds each by name.
        .text
        .p2align 2
        .globl _main, _text, _number
_main:
        adrp    x0, _text@GOTPAGE
        ldr     x0, [x0, _text@GOTPAGEOFF]
        adrp    x1, _number@GOTPAGE
        ldr     x1, [x1, _number@GOTPAGEOFF]
        ret

        .cstring
_text:  .asciz  "exported"

        .literal8
        .p2align 3
_number:
        .quad   0

        .data
        .p2align 3
_table: .quad   _text + 1, _number, _main + 4

        .subsections_via_symbols
