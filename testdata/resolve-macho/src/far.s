// Calls in both directions over `_gap`, which GAP bytes fill. Exits with 0 if all of them arrive.
	.text
	.p2align 2
	.globl	_main, _near
_main:
	stp	x29, x30, [sp, #-16]!
	mov	w0, #-40
	bl	_abs				// the stubs lie past the gap too
	bl	_far+4
	bl	_far
	sub	w0, w0, #45
	ldp	x29, x30, [sp], #16
	ret
_near:
	add	w0, w0, #2
	ret

	.section __TEXT,__gap,regular,pure_instructions
	.p2align 2
_gap:
	.space	GAP

	.section __TEXT,__far,regular,pure_instructions
	.p2align 2
	.globl	_far
_far:
	add	w0, w0, #1
	b	_near
	.subsections_via_symbols
