//! Signing, on images built field by field.
