//! Pairs each of a map's files with the object that the linker read.

use foldhash::HashMap;
use rayon::prelude::*;

use super::files::Files;
use super::layout::{MapLayout, Rows};
use super::pieces::Placed;
use crate::error::{Context, ErrorKind, Result, bail, error, in_order};
use crate::read::Image;
use crate::read::link_inputs::{Object, is_bitcode};

/// How an error about a stale object starts.
pub(crate) const STALE: &str = "the object does not match the image";

pub(super) fn place_all<'a>(layout: &'a MapLayout<'a>, files: &'a Files) -> Result<Vec<Option<Placed<'a>>>> {
    let mut candidates = files.candidates(layout.image.header.cputype)?;
    let moved = move_bitcode_rows(layout, &mut candidates)?;
    let place = |(file, candidates): (usize, &Vec<&'a [u8]>)| {
        let rows = moved.get(&file).unwrap_or(&layout.rows[file]);
        let placed = match best_fit(layout.image, candidates, rows) {
            Err(error) if error.kind() == ErrorKind::Mismatch => Err(error).context(|| STALE),
            Err(_) if candidates.iter().any(|data| Image::parse(data).is_ok_and(|image| image.is_linked())) => {
                let remedy = "link it as a static library, or do not merge it";
                Err(error!(Refused(NeedsObjects), "is merged into the image, and has no relocations; {remedy}"))
            }
            other => other,
        };
        placed.context(|| String::from_utf8_lossy(layout.map.files[file]))
    };
    in_order(candidates.par_iter().with_max_len(8).enumerate().map(place))
}

/// Places the candidate that fits `rows` best. There are several if archive members share a name.
fn best_fit<'a>(image: &Image, candidates: &[&'a [u8]], rows: &Rows<'a>) -> Result<Option<Placed<'a>>> {
    let attempts = candidates.iter().map(|data| Placed::new(image, data, rows));
    let fit = |attempt: &Result<Placed>| {
        attempt.as_ref().ok().filter(|_| candidates.len() > 1).map(|placed| placed.fit(image))
    };
    attempts.max_by_key(fit).transpose()
}

/// ld64 lists a function made by link-time optimisation under the bitcode file that it came from. This
/// drops the bitcode files from `candidates`, and returns the full rows of each object that really holds
/// such functions.
fn move_bitcode_rows<'a>(layout: &MapLayout<'a>, candidates: &mut [Vec<&'a [u8]>]) -> Result<HashMap<usize, Rows<'a>>> {
    let mut moved = HashMap::default();
    let is_source = |candidates: &Vec<&[u8]>| !candidates.is_empty() && candidates.iter().all(|data| is_bitcode(data));
    let sources: Vec<usize> =
        (0..candidates.len()).into_par_iter().filter(|&file| is_source(&candidates[file])).collect();
    if sources.is_empty() {
        return Ok(moved);
    }
    sources.iter().for_each(|&file| candidates[file].clear());
    // The linker lists the optimiser's objects last, so their symbols override other objects' local symbols here.
    let mut homes = HashMap::default();
    for (file, candidates) in candidates.iter().enumerate() {
        for object in candidates.iter().filter_map(|data| Object::parse(data).ok()) {
            let defined = object.symbols.iter().filter(|symbol| symbol.addr().is_some());
            homes.extend(defined.map(|symbol| (object.symbols.name(&symbol), file)));
        }
    }
    for row in sources.iter().flat_map(|&file| layout.rows[file].iter()) {
        match homes.get(row.name) {
            Some(&home) => moved.entry(home).or_insert_with(|| layout.rows[home].clone()).push(row),
            None if layout.image.section_at(row.addr).is_some_and(|section| section.is_code()) => {
                let (source, symbol) = (String::from_utf8_lossy(layout.map.files[row.file]), row.name.escape_ascii());
                bail!(
                    Mismatch,
                    "{source}: is bitcode, and no object in the map holds {symbol}; link with `-object_path_lto`"
                );
            }
            None => {}
        }
    }
    Ok(moved)
}
