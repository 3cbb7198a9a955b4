	.globl	_absolute
	.set	_absolute, 0x12345678
