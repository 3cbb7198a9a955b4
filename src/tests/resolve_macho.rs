//! Tests of resolve_macho.
