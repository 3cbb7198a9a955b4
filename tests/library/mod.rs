//! Tests that call the library.

mod optimize;
mod shrink;
mod size;

use macho_opt::preserve::Source;

use crate::support::testdata;

/// The link map that lies beside the fixture `name`.
fn map_of(name: &str) -> Source {
    Source::Map(testdata(&format!("{name}.map")))
}
