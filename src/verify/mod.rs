//! Phase 6: an independent check that a rewritten image behaves as the original.
