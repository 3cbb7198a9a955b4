//! `--map` and `--relocs`, which most commands share.

use std::path::PathBuf;

use macho_opt::certificate::Certificate;
use macho_opt::preserve::Source;
use macho_opt::release::Sources;
use macho_opt::{Input, Result};

#[derive(clap::Args)]
pub struct Targets {
    /// The input image's link map; the objects that it names must still exist
    #[arg(long, group = "source")]
    map: Option<PathBuf>,
    /// The input image's sidecar, from `macho-opt preserve`, or a folder in which to find each image's
    #[arg(long, value_name = "SIDECAR|DIR", group = "source")]
    relocs: Option<PathBuf>,
}

impl Targets {
    pub fn source(self) -> Option<Source> {
        self.map.map(Source::Map).or(self.relocs.map(Source::Sidecar))
    }

    /// The source of one image. It is an error if `--relocs` names a folder that has no sidecar for the image.
    pub fn source_of(self, image: &Input) -> Result<Option<Source>> {
        Sources::new(self.source())?.require(image)
    }
}

/// The address map of a shrunk image.
#[derive(clap::Args)]
pub struct AddressMap {
    /// What `shrink --address-map` wrote for AFTER; without it, a search finds where everything went
    #[arg(long, value_name = "FILE")]
    address_map: Option<PathBuf>,
}

impl AddressMap {
    pub fn read(&self) -> Result<Option<Certificate>> {
        self.address_map.as_deref().map(Certificate::read).transpose()
    }
}
