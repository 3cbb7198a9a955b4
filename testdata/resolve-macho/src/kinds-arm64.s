// Every arm64 relocation kind. A symbol `_at__NAME` marks the start of each section.
// Only one linker accepts some kinds: LLD or LD64 is defined for each.
// LLVM cannot write a negative ADDEND, so the script that builds this sets their sign bit.
	.set	MINUS_4, 0x7ffffc
	.set	MINUS_16, 0x7ffff0
	.text
	.p2align 2
	.globl	_at__text, _main, _forward
_at__text:
_main:
	bl	_forward
	bl	_forward+8			// ADDEND before BRANCH26
	b	_forward+MINUS_4		// a negative ADDEND
	bl	_imported_function		// through a stub
	adrp	x0, _at__data@PAGE
	add	x0, x0, _at__data@PAGEOFF
	adrp	x0, _aligned@PAGE+0x5000
	add	x0, x0, _aligned@PAGEOFF+0x5000
	adrp	x0, _aligned@PAGE+MINUS_16
	ldr	x1, [x0, _aligned@PAGEOFF+MINUS_16]
	ldrb	w1, [x0, _aligned@PAGEOFF+1]
	ldrsh	x1, [x0, _aligned@PAGEOFF+2]
	str	w1, [x0, _aligned@PAGEOFF+4]
	ldr	d1, [x0, _aligned@PAGEOFF+8]
	str	q1, [x0, _aligned@PAGEOFF]
	adrp	x0, _imported_data@GOTPAGE
	ldr	x0, [x0, _imported_data@GOTPAGEOFF]
	adrp	x0, _aligned@GOTPAGE		// relaxed
	ldr	x0, [x0, _aligned@GOTPAGEOFF]
	adrp	x0, _imported_thread_local@TLVPPAGE
	ldr	x0, [x0, _imported_thread_local@TLVPPAGEOFF]
	adrp	x0, _thread_local@TLVPPAGE	// relaxed
	ldr	x0, [x0, _thread_local@TLVPPAGEOFF]
	ret

	.section __TEXT,__other,regular,pure_instructions
	.p2align 2
_at__other:
	nop
_forward:
	nop
	nop
	b	_main

	.section __TEXT,__const
	.p2align 3
_at__const:
	.quad	_forward - _aligned + 5
	.long	_aligned - _forward - 7
	.long	_imported_data@GOT - .

	.data
	.p2align 4
_at__data:
	.quad	_forward + 4
	.quad	_aligned - 8
.ifdef LD64
	.quad	_aligned@GOT
.else
	.long	_absolute + 3
.endif
	.p2align 4
	.globl	_aligned
_aligned:
	.space	32

	.section __DATA,__thread_data,thread_local_regular
	.p2align 3
_at__thread_data:
	.quad	1
_thread_local$tlv$init:
	.quad	2

	.section __DATA,__thread_vars,thread_local_variables
	.p2align 3
	.globl	_thread_local
_at__thread_vars:
_thread_local:
	.quad	__tlv_bootstrap, 0, _thread_local$tlv$init
