//! Tests that run the command. They see only the library's public API.

mod artefacts;
mod audit;
mod conventions;
mod optimize;
mod order;
mod preserve;
mod release;
mod resolve_elf;
mod resolve_macho;
#[path = "../../tests/support.rs"]
mod shared;
mod shrink;
mod support;
mod verify;
