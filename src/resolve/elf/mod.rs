//! 32-bit ARM ELF, as Linux uses it.
//!
//! `inputs` and `program` turn files into sections and symbols, and `site` turns one relocation and
//! a destination into bytes. `link` takes destinations from a layout of its own, and `against` from
//! another linker's.

mod against;
mod file;
mod inputs;
mod library;
mod link;
mod program;
mod site;

use std::path::Path;

pub(super) use against::compare;
use link::ElfLink;

use super::{Entry, InputFile, Linked, Listing, Options};
use crate::error::Result;
use crate::write::{Like, Staged};

pub(super) fn list(files: &[InputFile], options: &Options, show: impl FnOnce(&Listing) -> Result<()>) -> Result<()> {
    let link = ElfLink::new(inputs::units(files)?, options, true)?;
    let program = &link.program;
    let resolve = |object: usize, emit: &mut dyn FnMut(&Entry)| {
        let live = program.objects[object].sections.clone().filter(|&section| program.sections[section].live);
        live.flat_map(|section| program.sites(section)).try_for_each(|site| {
            let site = site?;
            emit(&program.entry(&site, &link.resolve(&site)?));
            Ok(())
        })
    };
    show(&Listing::new(program.objects.len(), &resolve)?)
}

pub(super) fn link(files: &[InputFile], out: &Path, options: &Options) -> Result<Linked> {
    let link = ElfLink::new(inputs::units(files)?, options, false)?;
    let image = link.image()?;
    Staged::bytes(out, Like::Program, &image)?.commit()?;
    Ok(link.summary(image.len()))
}
