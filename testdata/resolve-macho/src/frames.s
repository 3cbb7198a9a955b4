// Functions that need __eh_frame: one that nothing calls, and one with a personality and an LSDA.
	.text
	.p2align 2
	.globl	_main, _unused
_unused:
	.cfi_startproc
	.cfi_escape 0x2e, 0x08		// DW_CFA_GNU_args_size, which compact unwind cannot express
	ret
	.cfi_endproc

_main:
	.cfi_startproc
	.cfi_personality 155, _imported_function
	.cfi_lsda 16, _handlers
	.cfi_escape 0x2e, 0x10
	nop
	ret
	.data_region jt32
	.long	0
	.end_data_region
	.cfi_endproc

	.section __TEXT,__gcc_except_tab
_handlers:
	.byte	0xff, 0xff, 1, 0
	.subsections_via_symbols
