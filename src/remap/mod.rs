//! The old-to-new address map of a compaction, and the unwind and debug tables rewritten through it.
