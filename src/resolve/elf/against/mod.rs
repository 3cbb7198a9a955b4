//! Checking our results against the bytes of an image that `ld.lld` linked.
//!
//! The map places the input sections, and from them we work out each symbol's address. The image's
//! own symbols serve only for what the inputs do not settle, so a caller may leave out the C library.

mod check;
mod detour;
mod image;
mod map;
mod merged;
mod placement;
mod unwind;

use std::path::Path;

use goblin::elf32::section_header::{SHF_COMPRESSED, SHT_REL};
use rayon::prelude::*;

use self::check::{Check, Verdict};
use self::image::{Image, start};
use self::map::{InputRow, Map};
use self::merged::Merged;
use self::placement::Rows;
use self::unwind::Unwind;
use super::file::rels;
use super::inputs;
use super::program::{Object, Program, SectionId};
use super::site::{Patch, Site};
use crate::addr::Addr;
use crate::error::{Context, Result, bail};
use crate::read::input::Input;
use crate::reloc::elf_arm::PREL31;
use crate::resolve::{Comparison, InputFile, Mismatch};

/// The inputs, as another linker laid them out.
struct Linked<'a> {
    program: Program<'a>,
    image: Image<'a>,
    /// The map's row for each input section, indexed by [`SectionId`].
    rows: Vec<Option<&'a InputRow<'a>>>,
    merged: Merged<'a>,
    unwind: Unwind,
}

pub(in crate::resolve) fn compare(files: &[InputFile], image_path: &Path, map_path: &Path) -> Result<Comparison> {
    let (image, map) = (Input::open(image_path)?, Input::open(map_path)?);
    let map = Map::parse(&map).in_file(map_path)?;
    let image = Image::parse(&image, &map).in_file(image_path)?;
    let (rows, mut units) = (Rows::new(&map, files), inputs::units(files)?);
    units.retain(|unit| unit.elf.is_object() && (unit.member.is_none() || rows.mention(unit)));
    let (units, unnamed_objects): (Vec<_>, Vec<_>) = units.into_iter().partition(|unit| rows.mention(unit));
    if units.is_empty() {
        bail!(Mismatch, "{}: names no object of the inputs", map_path.display());
    }
    // The linker may have dropped an object that the map does not name, or may never have seen it.
    let mut unknown = Comparison::default();
    for table in unnamed_objects.iter().flat_map(|unit| unit.elf.of_type(SHT_REL)) {
        unknown.skip("the map does not name the object", rels(table.data).len() as u64);
    }
    let mut program = Program::new(units)?;
    let rows = rows.claim(&mut program)?;
    program.resolve_symbols()?;
    let linked =
        Linked { merged: Merged::new(&program, &map, &image), unwind: Unwind::new(&image), program, image, rows };

    let compare_object = |object: &Object| {
        let mut comparison = Comparison::default();
        object.sections.clone().try_for_each(|section| linked.compare(section, &mut comparison)).map(|()| comparison)
    };
    let parts: Vec<_> = linked.program.objects.par_iter().map(compare_object).collect();
    parts.into_iter().try_fold(unknown, |all, part| Ok(all.merge(part?)))
}

impl Linked<'_> {
    fn compare(&self, section: SectionId, comparison: &mut Comparison) -> Result<()> {
        let (count, placed) = (rels(self.program.sections[section].rels).len() as u64, self.place(section));
        let (addr, bytes) = match placed {
            Ok(placed) => placed,
            Err(verdict) => {
                record(comparison, PREL31.name, Err(verdict), count);
                return Ok(());
            }
        };
        for site in self.program.sites(section) {
            let site = site?;
            let p = addr + site.offset as u64;
            let outcome = match bytes.get(site.offset..site.offset + site.kind.field.size) {
                Some(found) => Check { linked: self, site, p, found }.run(),
                None => Err(self.differs(&site, p, "the place is past the end of its section in the image")),
            };
            record(comparison, site.kind.name, outcome, 1);
        }
        Ok(())
    }

    /// A section's address, and the image's bytes from there on.
    fn place(&self, id: SectionId) -> Result<(Addr, &[u8]), Verdict> {
        let section = &self.program.sections[id];
        let (addr, output) = match self.rows[id] {
            _ if section.has(SHF_COMPRESSED) => return Err(Verdict::Uncompared("the section is compressed")),
            _ if section.name == b".eh_frame" => return Err(Verdict::Uncompared("the linker rewrites .eh_frame")),
            Some(row) => (row.section.addr, row.output),
            None if section.describes.is_some() => (self.place_unwind_entries(id)?, self.unwind.output),
            None => return Err(Verdict::Dead),
        };
        let output = &self.image.outputs[output];
        let bytes = output.data.get((addr - start(output)) as usize..).filter(|_| !output.data.is_empty());
        Ok((addr, bytes.ok_or(Verdict::Uncompared("the section is stripped from the image, or compressed"))?))
    }

    fn differs(&self, site: &Site, p: Addr, cause: impl ToString) -> Verdict {
        Verdict::Differs(Mismatch::new(&self.program.entry(site, &Patch::unresolved(site, p)), cause).into())
    }
}

fn record(comparison: &mut Comparison, kind: &'static str, outcome: Result<(), Verdict>, count: u64) {
    match outcome {
        _ if count == 0 => {}
        Ok(()) => comparison.count(kind, count),
        Err(Verdict::Differs(mismatch)) => {
            comparison.count(kind, count);
            comparison.mismatches.push(*mismatch);
        }
        Err(Verdict::Uncompared(reason)) => comparison.skip(reason, count),
        Err(Verdict::Dead) => comparison.dead += count,
    }
}
