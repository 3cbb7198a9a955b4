// Assembly, whose nop has to stay, and a self-relative pointer to code, as Swift has.
        .text
        .p2align 2
        .globl _padded
_padded:
        adrp    x8, _nine@PAGE
        nop
        ldr     w0, [x8, _nine@PAGEOFF]
        ret

        .const
        .p2align 2
_nine:  .long 9
        .globl _relative_pointer
_relative_pointer:
        .long _pointed_at - .

        .subsections_via_symbols
