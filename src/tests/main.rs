//! Tests of the whole product, through the command and the library, on the files in `testdata`.

mod audit;
mod optimize;
mod preserve;
mod release;
mod resolve_elf;
mod resolve_macho;
mod shrink;
mod shrunk;
mod support;
mod tables;
mod verify;
