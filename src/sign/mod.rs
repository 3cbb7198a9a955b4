//! Phase 7: ad-hoc code signatures.
