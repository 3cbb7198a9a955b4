// Frames that only an FDE describes. A function's name says whether a compact encoding can replace it.
.subsections_via_symbols
.text
.p2align 2

.macro function name
.globl \name
\name:
    .cfi_startproc
    .cfi_same_value w28 // makes the assembler keep the FDE
.endm

.macro frame size
    sub sp, sp, #\size
    stp x29, x30, [sp, #\size - 16]
    add x29, sp, #\size - 16
    .cfi_def_cfa w29, 16
    .cfi_offset w30, -8
    .cfi_offset w29, -16
.endm

function _standard_frame
    frame 32
    stp x20, x19, [sp]
    .cfi_offset w19, -24
    .cfi_offset w20, -32
    bl _first
    .fill 80, 4, 0x91000400 // add x0, x0, #1: far enough for a longer advance
    blr x19
    .cfi_def_cfa wsp, 32
    brk #1
    .cfi_endproc

function _standard_leaf
    sub sp, sp, #48
    .cfi_def_cfa_offset 48
    add sp, sp, #48
    .cfi_def_cfa_offset 0
    ret
    .cfi_endproc

function _odd_saves_late
    frame 32
    bl _first
    stp x20, x19, [sp]
    .cfi_offset w19, -24
    .cfi_offset w20, -32
    bl _first
    brk #1
    .cfi_endproc

function _odd_swapped_pair
    frame 32
    stp x19, x20, [sp]
    .cfi_offset w19, -32
    .cfi_offset w20, -24
    bl _first
    brk #1
    .cfi_endproc

function _odd_half_pair
    frame 32
    str x19, [sp, #8]
    .cfi_offset w19, -24
    bl _first
    brk #1
    .cfi_endproc

function _odd_no_frame_pointer
    str x30, [sp, #-16]!
    .cfi_def_cfa_offset 16
    .cfi_offset w30, -16
    bl _first
    brk #1
    .cfi_endproc

function _odd_expression
    frame 16
    .cfi_escape 0x0f, 2, 0x8d, 16 // DW_CFA_def_cfa_expression: DW_OP_breg29 16
    bl _first
    brk #1
    .cfi_endproc
