//! Compares our value for each Mach-O relocation with what a real linker wrote.
//!
//! Objects are placed and relocated by the same code as in `preserve`. But where `preserve` stops at a difference, this
//! module records it and goes on.

mod inputs;
mod unwind;

use std::path::Path;

use goblin::mach::constants::{S_MOD_INIT_FUNC_POINTERS, S_MOD_TERM_FUNC_POINTERS};
use rayon::prelude::*;

use self::unwind::Tables;
use super::render::dump;
use super::{Comparison, InputFile, Mismatch};
use crate::addr::Addr;
use crate::error::{Context, Result, bail};
use crate::preserve::link::{
    Derived, FinishedLink, Located, Location, MapLayout, Placed, Pointee, Replayed, Treatment, Verdict,
};
use crate::read::input::Input;
use crate::read::link_inputs::Relocation;
use crate::read::link_map::LinkMap;
use crate::read::runtime::Fixups;
use crate::read::{Image, Section, fat};

pub(super) fn compare(inputs: &[InputFile], image_path: &Path, map_path: &Path) -> Result<Comparison> {
    let (file, text) = (Input::open(image_path)?, Input::open(map_path)?);
    let map = LinkMap::parse(&text).in_file(map_path)?;
    let slices = fat::slices(&file).in_file(image_path)?;
    let slice = slices.iter().find(|slice| slice.arch().as_bytes() == map.arch).unwrap_or(&slices[0]);
    if !matches!(slice.arch(), "arm64" | "x86_64") {
        bail!(Refused, "{}: is for {}, not arm64 or x86_64", image_path.display(), slice.arch());
    }
    let image = Image::parse(slice.data).in_file(image_path)?;
    let layout = MapLayout::new(&image, &map).in_file(map_path)?;
    let inputs::Opened { files, is_input } = inputs::open(inputs, &layout, map_path)?;
    let fixups = Fixups::parse(&image).in_file(image_path)?;
    let link = FinishedLink::new(&layout, &files, &fixups)?;
    let tables = Tables::new(&image).in_file(image_path)?;
    let objects: Vec<_> = link.placed().filter(|&(file, _)| is_input[file]).collect();
    let of_object = |&(file, placed): &(usize, _)| {
        let tally = Tally { link: &link, placed, name: link.name(file), comparison: Comparison::default() };
        tally.finish(&tables).context(|| link.name(file))
    };
    let parts: Vec<_> = objects.par_iter().map(of_object).collect();
    parts.into_iter().try_fold(Comparison::default(), |all, part| Ok(all.merge(part?)))
}

/// The comparison of one object.
struct Tally<'l, 'a> {
    link: &'l FinishedLink<'a>,
    placed: &'l Placed<'a>,
    name: String,
    comparison: Comparison,
}

impl Tally<'_, '_> {
    fn finish(mut self, tables: &Tables) -> Result<Comparison> {
        let placed = self.placed;
        self.link.replay(placed, |replayed| {
            self.take_piece(replayed);
            Ok(())
        })?;
        for (number, section) in placed.object.image.sections.iter().enumerate() {
            match placed.treatments[number] {
                Treatment::Unwind => self.take_unwind(section, tables)?,
                Treatment::Dropped => self.comparison.dead += placed.object.relocations(section)?.count() as u64,
                _ => self.take_unplaced(number, section)?,
            }
        }
        Ok(self.comparison)
    }

    fn take_piece(&mut self, replayed: &Replayed) {
        let section = &self.placed.object.image.sections[replayed.piece.section];
        for field in replayed.fields {
            match field.verdict {
                Verdict::Assumed(reason) => self.comparison.skip(reason, 1),
                Verdict::Agrees => self.comparison.count(field.kind.name, 1),
                Verdict::Differs => {
                    let cause = self.cause(replayed, field);
                    self.differs(section, &field.relocation, field.kind.name, field.place, cause);
                }
            }
        }
        if let Some(&place) = replayed.other_differences.first() {
            self.comparison.mismatches.push(Mismatch {
                file: self.name.clone(),
                section: section.name.escape_ascii().to_string(),
                offset: replayed.piece.range.start + (place - replayed.addr) as u64,
                place,
                kind: "no relocation",
                referent: "anything".into(),
                cause: "the image's bytes are not the object's".into(),
            });
        }
    }

    fn cause(&self, replayed: &Replayed, field: &Derived) -> String {
        let at = (field.place - replayed.addr) as usize;
        let [ours, linked] =
            [replayed.ours, replayed.linked].map(|bytes| &bytes[at..at + usize::from(field.relocation.size)]);
        if ours != linked {
            return format!("expected bytes {}, found {}", dump(ours), dump(linked));
        }
        let Located { location, addend } =
            self.link.locate(self.placed, field.relocation.referent, field.relocation.addend);
        let wanted = match location {
            Location::Known(Pointee::Local(addr)) => format!("expected {}", addr.offset(addend)),
            Location::Missing => "the link has no such referent".into(),
            _ => "the field does not lead there".into(),
        };
        format!("{wanted}; found bytes {}", dump(linked))
    }

    /// Counts the relocations of a section that lie in no live piece.
    fn take_unplaced(&mut self, number: usize, section: &Section) -> Result<()> {
        let pieces = self.placed.pieces_in(number);
        if !pieces.is_empty() && pieces.iter().all(|piece| piece.is_live) {
            return Ok(());
        }
        let may_be_converted = matches!(section.kind(), S_MOD_INIT_FUNC_POINTERS | S_MOD_TERM_FUNC_POINTERS)
            || self.placed.treatments[number] == Treatment::Edited;
        for relocation in self.placed.object.relocations(section)? {
            match self.placed.piece_at(number, relocation?.offset.into()) {
                None => self.comparison.skip("the linker merges the section's records", 1),
                Some(piece) if piece.is_live => {}
                Some(piece) if piece.addr.is_some() || piece.is_labelled && !may_be_converted => {
                    self.comparison.dead += 1
                }
                Some(_) => self.comparison.skip("the map does not place the atom", 1),
            }
        }
        Ok(())
    }

    fn differs(&mut self, section: &Section, relocation: &Relocation, kind: &'static str, place: Addr, cause: String) {
        self.comparison.count(kind, 1);
        self.comparison.mismatches.push(Mismatch {
            file: self.name.clone(),
            section: section.name.escape_ascii().to_string(),
            offset: relocation.offset.into(),
            referent: String::from_utf8_lossy(self.placed.referent_name(relocation.referent)).into(),
            place,
            kind,
            cause,
        });
    }
}
