//! Phase 2: the places worth a closer look. Every `adrp` that writes a register is a candidate, hinted or not.

use std::ops::Range;

use rayon::prelude::*;

use crate::addr::Addr;
use crate::arm64::{Family, Insn, Reg};
use crate::preserve::{Hint, HintKind};
use crate::read::{Code, Pos, Sieve};

/// The pc-relative instructions in one piece of the code. A piece is the unit of work for a thread.
pub struct Piece {
    pub range: Range<Pos>,
    /// Every `adrp`, ascending.
    pub pages: Vec<u32>,
    /// Each `adrp` that may refer to code, and every `adr` and literal load.
    pub code_references: Vec<u32>,
}

/// Scans all the code in parallel.
pub fn find(code: &Code<'_>) -> Vec<Piece> {
    let code_pages: Vec<_> = code.sections().map(|s| code.addr_of(s.start).page()..=code.addr_of(s.end - 1)).collect();
    let scan = |(sieve, sites): &mut (Sieve, Vec<u32>), range: Range<Pos>| {
        sites.clear();
        sieve.load(code.words(range.clone()), range.start);
        sieve.select(Family::PC_RELATIVE, sites);
        let (start, addr) = (range.start, code.addr_of(range.start));
        let mut piece = Piece { range, pages: Vec::with_capacity(sites.len()), code_references: Vec::new() };
        for &site in &*sites {
            match Insn::decode(code.word(site as Pos), addr + (site as Pos - start) as u64 * 4) {
                // This `adrp` writes `xzr`. A later use of register 31 means `sp`, so the two are no pair.
                Insn::Adrp { rd: Reg::SP_OR_ZR, .. } => {}
                Insn::Adrp { page, .. } => {
                    piece.pages.push(site);
                    if code_pages.iter().any(|pages| pages.contains(&page)) {
                        piece.code_references.push(site);
                    }
                }
                Insn::Adr { .. } | Insn::Literal { .. } => piece.code_references.push(site),
                _ => {}
            }
        }
        piece
    };
    code.pieces().into_par_iter().map_init(Default::default, scan).collect()
}

/// What the hints say about one `adrp`.
#[derive(Clone, Copy, Default)]
pub struct Claim {
    /// The only user of the `adrp`, and then the only user of that instruction's result.
    pub users: [Option<Addr>; 2],
    /// Whether the `adrp` repeats the page of an earlier one.
    pub repeats: bool,
}

impl Claim {
    pub fn exists(&self) -> bool {
        self.repeats || self.users[0].is_some()
    }
}

/// The hints of an image, to be asked about by address.
pub struct Claims<'a> {
    /// Sorted by the address of their first instruction.
    hints: &'a [Hint],
    /// The address of the second `adrp` of each `AdrpAdrp` hint, ascending.
    repeats: Vec<Addr>,
}

impl<'a> Claims<'a> {
    pub fn new(hints: &'a [Hint]) -> Self {
        let pairs = hints.iter().filter(|hint| hint.kind() == HintKind::AdrpAdrp);
        let mut repeats: Vec<_> = pairs.filter_map(|hint| hint.places().nth(1)).collect();
        repeats.sort();
        Self { hints, repeats }
    }

    /// Returns a function that gives the claim on an `adrp` in constant time. It must be called with
    /// ascending addresses, from `start` on.
    pub fn reader(&self, start: Addr) -> impl FnMut(Addr) -> Claim {
        let mut hints = &self.hints[self.hints.partition_point(|hint| hint.first() < start)..];
        let mut repeats = &self.repeats[self.repeats.partition_point(|&place| place < start)..];
        move |adrp| {
            let mut claim = Claim::default();
            while let [hint, rest @ ..] = hints
                && hint.first() <= adrp
            {
                if hint.first() == adrp && hint.kind() != HintKind::AdrpAdrp {
                    claim.users = [1, 2].map(|index| hint.places().nth(index));
                }
                hints = rest;
            }
            while let [place, rest @ ..] = repeats
                && *place <= adrp
            {
                claim.repeats |= *place == adrp;
                repeats = rest;
            }
            claim
        }
    }
}
