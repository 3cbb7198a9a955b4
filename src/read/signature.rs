//! The embedded code signature.
