// Assembled twice and linked together, so that each local name and each string exists twice.
        .text
        .p2align 2
_helper:
        add     w0, w0, #7
        ret

#ifdef FIRST
        .globl _main
_main:
#else
        .globl _other
_other:
#endif
        stp     x29, x30, [sp, #-16]!
        adrp    x0, _count@TLVPPAGE
        ldr     x0, [x0, _count@TLVPPAGEOFF]
        ldr     x8, [x0]
        blr     x8
        adrp    x1, _helper@PAGE
        add     x1, x1, _helper@PAGEOFF
        adrp    x2, _class_reference@PAGE
        ldr     x2, [x2, _class_reference@PAGEOFF]
        bl      _helper
Lpage:  adrp    x8, l_text@PAGE
Ladd:   add     x8, x8, l_text@PAGEOFF
Lload:  ldr     w8, [x8, #4]
        add     w0, w0, w8
        ldp     x29, x30, [sp], #16
        ret
        .loh AdrpAddLdr Lpage, Ladd, Lload

        .cstring
        .p2align 3
l_text: .asciz  "written twice"

        .data
        .p2align 3
_class: .quad   1

        .section __DATA,__objc_classrefs
        .p2align 3
_class_reference:
        .quad   _class

        .tbss   _count$tlv$init, 4, 2
        .section __DATA,__thread_vars,thread_local_variables
        .p2align 3
_count: .quad   __tlv_bootstrap, 0, _count$tlv$init

        .subsections_via_symbols
