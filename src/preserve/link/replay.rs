//! Relocates each live piece of one object, and compares it with the image.

use foldhash::{HashMap, HashSet};

use super::choices::Key;
use super::{Derived, Link, Location, Piece, Placed, Pointee, Treatment, Verdict};
use crate::addr::Addr;
use crate::error::{Result, bail, error};
use crate::preserve::Rewrite;
use crate::preserve::rewrites::explain;
use crate::read::Section;
use crate::read::link_inputs::{Referent, Relocation};

/// One live piece, compared.
pub(crate) struct Replayed<'r> {
    pub piece: &'r Piece,
    pub addr: Addr,
    /// Whether it lies in a code section of the image.
    pub is_code: bool,
    /// Ascending.
    pub fields: &'r [Derived],
    pub rewrites: &'r [Rewrite],
    /// Where it differs from the image outside its fields, ascending.
    pub strays: &'r [Addr],
    /// Its bytes as we relocated them.
    pub ours: &'r [u8],
    /// Its bytes in the image.
    pub linked: &'r [u8],
}

pub(super) struct Replay<'l, 'a> {
    pub link: &'l Link<'a>,
    pub placed: &'l Placed<'a>,
    pub choices: HashMap<Key, Addr>,
    /// Each symbol's location, once it has been asked for.
    locations: Vec<Option<Location<'a>>>,
    /// The stubs and thunks that have been followed, each with where it leads.
    followed: HashSet<(Addr, Pointee<'a>)>,
}

/// Reused from piece to piece.
#[derive(Default)]
struct Buffers {
    ours: Vec<u8>,
    fields: Vec<Derived>,
    rewrites: Vec<Rewrite>,
}

impl<'a> Link<'a> {
    /// Gives `visit` each live piece of an object, in the object's order.
    pub fn replay(&self, placed: &Placed<'a>, mut visit: impl FnMut(&Replayed) -> Result<()>) -> Result<()> {
        let locations = vec![None; placed.object.symbols.entries.len()];
        let mut replay =
            Replay { link: self, placed, locations, choices: HashMap::default(), followed: HashSet::default() };
        let mut buffers = Buffers::default();
        for (number, section) in placed.object.image.sections.iter().enumerate() {
            let pieces = placed.pieces_in(number);
            if section.data.is_empty() || !pieces.iter().any(|piece| piece.is_live) {
                continue;
            }
            let relocations = placed.sorted_relocations(section)?;
            let pieces = with_relocations(pieces, &relocations);
            if self.is_arm64 {
                replay.read_choices(section, &pieces)?;
            }
            for &(piece, relocations) in &pieces {
                replay.compare(section, piece, relocations, &mut buffers, &mut visit)?;
            }
        }
        Ok(())
    }
}

/// Deals a section's sorted relocations out to its pieces.
fn with_relocations<'p>(pieces: &'p [Piece], mut rest: &'p [Relocation]) -> Vec<(&'p Piece, &'p [Relocation])> {
    let deal = |piece: &'p Piece| {
        let count = rest.iter().take_while(|relocation| u64::from(relocation.offset) < piece.range.end).count();
        (piece, rest.split_off(..count).unwrap_or_default())
    };
    pieces.iter().map(deal).collect()
}

impl<'a> Replay<'_, 'a> {
    #[inline]
    pub fn locate(&mut self, referent: Referent, addend: i64) -> (Location<'a>, i64) {
        match referent {
            Referent::Symbol(index) => {
                let locate = || self.link.locate_symbol(self.placed, index as usize);
                (*self.locations[index as usize].get_or_insert_with(locate), addend)
            }
            Referent::Section(_) => self.link.locate(self.placed, referent, addend),
        }
    }

    pub fn leads_to(&mut self, addr: Addr, wanted: Pointee<'a>) -> bool {
        self.followed.contains(&(addr, wanted))
            || self.link.leads_to(addr, wanted) && self.followed.insert((addr, wanted))
    }

    /// A live piece's address, and its bytes in the image.
    pub fn linked(&self, piece: &Piece) -> Result<Option<(Addr, &'a [u8])>> {
        let Some(addr) = piece.live_addr() else { return Ok(None) };
        match self.link.image.bytes_from(addr).and_then(|rest| rest.get(..piece.size() as usize)) {
            Some(bytes) => Ok(Some((addr, bytes))),
            None if self.placed.treatments[piece.section] == Treatment::Edited => Ok(None),
            // ld64 moves data that is all zeros out of the file.
            None if self.link.image.section_at(addr).is_some_and(Section::is_zerofill)
                && self.placed.bytes(piece).iter().all(|&byte| byte == 0) =>
            {
                Ok(None)
            }
            None => {
                bail!(Mismatch, "the map puts {} outside the image", self.placed.describe(piece, piece.range.start))
            }
        }
    }

    fn compare(
        &mut self,
        section: &Section,
        piece: &Piece,
        relocations: &[Relocation],
        Buffers { ours, fields, rewrites }: &mut Buffers,
        visit: &mut impl FnMut(&Replayed) -> Result<()>,
    ) -> Result<()> {
        let Some((addr, linked)) = self.linked(piece)? else { return Ok(()) };
        ours.clear();
        ours.extend_from_slice(self.placed.bytes(piece));
        fields.clear();
        rewrites.clear();
        for &relocation in relocations {
            let at = (u64::from(relocation.offset) - piece.range.start) as usize;
            if at + usize::from(relocation.size) > ours.len() {
                return Err(error!(
                    Malformed,
                    "the relocation at {}+{:#x} spans two atoms",
                    section.full_name(),
                    relocation.offset
                ));
            }
            let (kind, place) = (self.link.kind(section, &relocation)?, addr + at as u64);
            let mut field =
                Derived { relocation, kind, place, referent: None, addend: 0, origin: None, verdict: Verdict::Agrees };
            self.derive(&mut field, section, ours, linked, at);
            fields.push(field);
        }
        let is_code = self.link.image.section_at(addr).is_some_and(Section::is_code);
        let mut strays = match ours == linked {
            true => Vec::new(),
            false if is_code && self.link.is_arm64 => explain(addr, ours, linked, &self.link.fixed_slots, rewrites),
            false => (0..ours.len()).filter(|&at| ours[at] != linked[at]).map(|at| addr + at as u64).collect(),
        };
        strays.retain(|&place| !blame(fields, place));
        if self.placed.treatments[piece.section] == Treatment::Edited {
            strays.clear();
            let edited = fields.iter_mut().filter(|field| field.verdict == Verdict::Differs);
            edited.for_each(|field| field.verdict = Verdict::Assumed("the linker edits Objective-C metadata"));
        }
        visit(&Replayed { piece, addr, is_code, fields, rewrites, strays: &strays, ours, linked })
    }
}

/// Marks the field that holds a difference, if one does.
fn blame(fields: &mut [Derived], place: Addr) -> bool {
    let count = fields.partition_point(|field| field.place <= place);
    let field = fields[..count].last_mut().filter(|field| place < field.place + field.relocation.size.into());
    field.map(|field| field.verdict = Verdict::Differs).is_some()
}

impl<'a> Placed<'a> {
    pub fn sorted_relocations(&self, section: &Section) -> Result<Vec<Relocation>> {
        let all = self.object.relocations(section)?;
        let mut relocations = Vec::with_capacity(section.header.nreloc as usize);
        for relocation in all {
            relocations.push(relocation?);
        }
        // They usually descend, which the sort sees at once.
        relocations.sort_unstable_by_key(|relocation| relocation.offset);
        Ok(relocations)
    }

    /// The name of a symbol or a section.
    pub fn referent_name(&self, referent: Referent) -> &'a [u8] {
        let symbols = self.object.symbols;
        match referent {
            Referent::Symbol(index) => symbols.get(index as usize).map_or(b"", |symbol| symbols.name(&symbol)),
            Referent::Section(index) => self.object.image.sections[index as usize].name,
        }
    }

    /// `symbol+0x10` for an offset of a piece's section. This searches, so keep it for messages.
    pub fn describe(&self, piece: &Piece, offset: u64) -> String {
        let (symbols, section) = (self.object.symbols, &self.object.image.sections[piece.section]);
        let nearest = symbols
            .iter()
            .filter(|symbol| usize::from(symbol.section) == piece.section + 1)
            .filter_map(|symbol| Some((symbol.addr()?.0 - section.addr.0, symbols.name(&symbol))))
            .filter(|&(start, _)| (piece.range.start..=offset).contains(&start))
            .max_by_key(|&(start, name)| (start, !name.starts_with(b"ltmp")));
        match nearest {
            Some((start, name)) if start == offset => name.escape_ascii().to_string(),
            Some((start, name)) => format!("{}+{:#x}", name.escape_ascii(), offset - start),
            None => format!("{}+{offset:#x}", section.full_name()),
        }
    }
}
