//! The tables that dyld and the unwinder read: fixups, exports, entry points and unwind data.
