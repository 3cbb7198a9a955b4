//! Resolving the relocations of unlinked inputs.
