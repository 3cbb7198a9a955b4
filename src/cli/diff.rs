//! `macho-opt diff`.

use std::path::PathBuf;
use std::process::ExitCode;

use macho_opt::Result;
use macho_opt::audit::{self, Listing};
use macho_opt::release::{for_each_pair, holds_images, open_macho};

use super::DIFFERENT;
use super::audit::Output;
use super::many::{self, Skip};
use super::targets::{AddressMap, Targets};

/// Explain how two images of one link differ, whoever rewrote it
///
/// Whatever is not a known rewrite is listed as unexplained. The exit status is 0 if the code is
/// the same, and 1 if it is not.
#[derive(clap::Args)]
pub struct Args {
    /// The original image, or a folder, wheel or .ipa
    before: PathBuf,
    /// The rewritten one
    after: PathBuf,
    #[command(flatten)]
    targets: Targets,
    #[command(flatten)]
    address_map: AddressMap,
    #[command(flatten)]
    skip: Skip,
    #[command(flatten)]
    pub output: Output,
}

pub fn run(Args { before, after, targets, address_map, skip, output }: Args) -> Result<ExitCode> {
    let status = |listing: &Listing<'_>| if listing.code_differs() { DIFFERENT } else { 0 };
    let certificate = address_map.read()?;
    if !holds_images(&before) && !holds_images(&after) {
        let (before, after) = (open_macho(&before)?, open_macho(&after)?);
        let listing = audit::diff_with(&before, &after, targets.source_of(&before)?.as_ref(), certificate.as_ref())?;
        output.print(&listing)?;
        return Ok(status(&listing).into());
    }
    let (sources, mut reports) = (many::sources(targets)?, output.reports()?);
    for_each_pair(&before, &after, &skip.globs, |name, pair| {
        match pair.map(|(old, new)| audit::diff_with(old, new, sources.of(old).as_ref(), certificate.as_ref())) {
            Ok(Ok(listing)) => reports.add(name, status(&listing), |out| output.write(out, &listing)),
            Ok(Err(error)) => reports.add_error(name, &error, None),
            Err(missing) => reports.add_error(name, &missing, Some(DIFFERENT)),
        }
    })?;
    reports.finish(&before, |same| if same { "All hold the same code." } else { "Not all hold the same code." })
}
