//! The `optimize` pipeline, from a file's bytes to the verified and signed result.
