//! Link maps from lld, ld64 and Apple's current linker.
