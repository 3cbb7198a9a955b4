// Every x86-64 relocation kind. A symbol `_at__NAME` marks the start of each section.
// Only one linker accepts some kinds: LLD or LD64 is defined for each.
	.text
	.globl	_at__text, _main, _forward
_at__text:
_main:
	call	_forward
	jmp	_forward+1
	call	_imported_function		// through a stub
	lea	_aligned(%rip), %rax
	lea	_aligned-24(%rip), %rax
	movb	$1, _aligned(%rip)		// SIGNED_1
	movw	$1, _aligned(%rip)		// SIGNED_2
	movl	$1, _aligned(%rip)		// SIGNED_4
	lea	Lanonymous+4(%rip), %rax	// section-relative
	movq	_imported_data@GOTPCREL(%rip), %rax
	movq	_aligned@GOTPCREL(%rip), %r9	// relaxed
	pushq	_imported_data@GOTPCREL(%rip)
	movq	_imported_thread_local@TLVP(%rip), %rdi
	movq	_thread_local@TLVP(%rip), %rdi	// relaxed
.ifdef LD64
	jrcxz	_forward			// a one-byte BRANCH
.endif
	ret
_forward:
	nop
	jmp	_main

	.section __TEXT,__anonymous
	.p2align 3
Lanonymous:
	.quad	1, 2

	.section __TEXT,__const
	.p2align 3
_at__const:
	.quad	_forward - _aligned + 5
	.long	_aligned - _forward - 7
	.long	_imported_data@GOTPCREL + 4

	.data
	.p2align 4
_at__data:
	.quad	_forward + 4
	.quad	Lanonymous + 8			// section-relative
.ifdef LLD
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
