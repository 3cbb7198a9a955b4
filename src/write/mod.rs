//! Phase 8: files replaced whole or not at all.
