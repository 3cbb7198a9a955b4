//! Tests of whole pipelines that use the crate's private modules. Tests of the public API are in `/tests`.

mod constants;
mod damage;
mod optimize;
mod preserve;
mod shrink;
mod shrunk;
pub mod support;
mod tables;
mod unclaimed_bytes;
mod verify;
mod write;

use crate::Addr;
use crate::read::{Image, Symbols};

/// Where a symbol is defined.
#[track_caller]
fn symbol(image: &Image<'_>, name: &str) -> Addr {
    let symbols = Symbols::parse(image).unwrap();
    let mut named = symbols.iter().filter(|symbol| symbols.name(symbol) == name.as_bytes());
    named.find_map(|symbol| symbol.addr()).unwrap_or_else(|| panic!("no symbol {name}"))
}
