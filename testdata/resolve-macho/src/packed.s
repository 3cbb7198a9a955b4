// Pointers nine bytes apart, which no chain of fixups can link.
	.data
	.globl	_packed
_packed:
	.quad	_packed
	.byte	0
	.quad	_packed
