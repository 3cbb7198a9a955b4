//! What a link reads: objects with their relocations and hints, and archives.
