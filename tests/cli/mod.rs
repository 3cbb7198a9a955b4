//! Tests that run the command.

mod artefacts;
mod audit;
mod conventions;
mod optimize;
mod order;
mod preserve;
mod release;
mod resolve_elf;
mod resolve_macho;
mod shrink;
mod size;
mod verify;
