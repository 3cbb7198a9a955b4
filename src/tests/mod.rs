//! Tests of whole pipelines on the files in `testdata`. Those that run the command are in `cli/tests`.

mod damage;
mod optimize;
mod preserve;
mod shrink;
mod shrunk;
pub mod support;
mod tables;
mod verify;
mod write;
