//! Tests of resolve_elf.
