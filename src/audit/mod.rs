//! What was rewritten and why, as text, JSON, HTML or a snapshot.
