//! Tests that read a linked image with the library's own readers.

mod damage;
mod frames;
mod kinds;
mod stubs;
mod symbols;

use std::fs;
use std::path::{Path, PathBuf};

use crate::addr::Addr;
use crate::read::{Image, Symbol, Symbols};
use crate::resolve::{self, Options};
use crate::tests::support::testdata;

fn fixture(name: &str) -> PathBuf {
    testdata("resolve-macho").join(name)
}

#[track_caller]
fn link(inputs: &[PathBuf], options: &Options) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    resolve::link(inputs, &folder.path().join("out"), options).unwrap();
    fs::read(folder.path().join("out")).unwrap()
}

fn symbol(image: &Image, name: impl AsRef<[u8]>) -> Option<Symbol> {
    let symbols = Symbols::parse(image).unwrap();
    symbols.iter().find(|symbol| !symbol.is_stab() && symbols.name(symbol) == name.as_ref())
}

#[track_caller]
fn address(image: &Image, name: impl AsRef<[u8]>) -> Addr {
    let name = name.as_ref();
    Addr(symbol(image, name).unwrap_or_else(|| panic!("no symbol {}", name.escape_ascii())).value)
}
