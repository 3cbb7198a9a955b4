//! `--map` and `--relocs`, which most commands share.

use std::path::PathBuf;

use macho_opt::preserve::Source;

#[derive(clap::Args)]
pub struct Targets {
    /// The input image's link map; the objects that it names must still exist
    #[arg(long, group = "source")]
    map: Option<PathBuf>,
    /// The input image's sidecar, from `macho-opt preserve`
    #[arg(long, value_name = "SIDECAR", group = "source")]
    relocs: Option<PathBuf>,
}

impl Targets {
    pub fn source(self) -> Option<Source> {
        self.map.map(Source::Map).or(self.relocs.map(Source::Sidecar))
    }
}
