//! Making an image smaller.
