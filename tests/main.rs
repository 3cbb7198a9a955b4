//! Tests of the command and of the library's public API. They are one binary, so that they link once.

mod cli;
mod library;
#[path = "../src/tests/support.rs"]
mod shared;
mod support;
