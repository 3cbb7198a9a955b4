//! Shrinks a link's output, after `dsymutil` has read its debug map.

use std::io;
use std::path::Path;
use std::process::Command;

use super::Link;
use crate::error::{Context, Result, bail, error};
use crate::preserve::Source;
use crate::read::input::Input;
use crate::shrink::{Dsym, Job, Options, Outcome, dsym_beside, has_debug_map, shrink_file};

impl Link {
    /// Shrinks the output in place, if there is one; `options.source` is the link's own map.
    ///
    /// If the image has a debug map, `dsymutil` first makes `IMAGE.dSYM`, which is then rewritten.
    /// With no `dsymutil`, the debugging information is dropped.
    pub fn shrink(&self, options: &Options, dsymutil: Option<&Path>) -> Result<Option<Outcome>> {
        let Some(image) = &self.image else { return Ok(None) };
        // Doing without the objects takes a promise that only the user can give.
        let map = self.map.clone().ok_or_else(|| error!(Refused, "the link left no usable map to shrink it by"));
        let options = Options { source: Some(Source::Map(map.in_file(image)?)), ..options.clone() };
        let input = Input::open(image)?;
        let dsym = match dsymutil {
            Some(dsymutil) if has_debug_map(&input).in_file(image)? => make_dsym(dsymutil, image)?,
            _ => Dsym::Discard,
        };
        shrink_file(&input, &Job { options, dsym, ..Job::default() }).map(Some)
    }
}

fn make_dsym(dsymutil: &Path, image: &Path) -> Result<Dsym> {
    // An absolute path cannot be taken for a flag.
    let (dsym, image) = (dsym_beside(image), std::path::absolute(image)?);
    let status = Command::new(dsymutil).arg(&image).arg("-o").arg(dsym_beside(&image)).stdout(io::stderr()).status();
    let status = status.context(|| format!("cannot run {}; give --dsymutil or --no-dsym", dsymutil.display()))?;
    if !status.success() {
        bail!(Refused, "{} failed ({status}), so {} was not shrunk", dsymutil.display(), image.display());
    }
    Ok(Dsym::Rewrite(dsym))
}
