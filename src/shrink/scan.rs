//! Reads one piece: which words refer to an address, and whether its inside may move.
//!
//! A distance that the assembler folded into a number is recorded nowhere. But it is useless
//! without an address to add it to, so a function is safe to change if no address inside it is ever
//! built. That covers jump tables and computed branches of every shape without recognising them.

use std::ops::Range;

use super::code::{Code, Op, is_adrp, within};
use super::jump_tables::{Dispatch, JumpTable, Search, sum_before};
use super::marks::Marks;
use super::pages;
use super::pieces::{Piece, Pieces, input_section, is_table_entry};
use super::report::Reason;
use crate::addr::Addr;
use crate::arm64::{Flow, Insn, Reg};
use crate::error::{Result, bail};
use crate::preserve::{InstructionField, InstructionTarget, Preserved};
use crate::read::Image;

/// What the scan of every piece needs. Each list is sorted.
pub struct Surroundings<'a> {
    pub image: &'a Image<'a>,
    pub preserved: Option<&'a Preserved>,
    pub text: Range<Addr>,
    pub text_pieces: &'a Pieces,
    /// Words in code that are known to be data.
    pub data: &'a [Addr],
    pub pads: &'a [Addr],
}

#[derive(Default)]
pub struct Findings {
    pub rigid: Option<Reason>,
    /// The words that do not mean what they decode as.
    pub ops: Vec<(Addr, Op)>,
    /// The addresses in `__text` that it builds or loads from, its dispatches' aside.
    pub taken: Vec<Addr>,
    /// Where it branches to, other than by a `b` or `bl` to the start of a piece.
    pub entered: Vec<Addr>,
    /// Pairs of addresses, one of them in another piece, whose distance a word of it may hold.
    pub spans: Vec<Range<Addr>>,
    pub tables: Vec<JumpTable>,
    /// The starts of the ranges of unnamed data that it refers to, once for each reference. Sorted.
    pub unnamed: Vec<Addr>,
}

struct Scan<'a> {
    around: &'a Surroundings<'a>,
    code: &'a Code<'a>,
    range: &'a Range<Addr>,
    /// `None` where there are no objects to ask, so that every word is taken for an instruction.
    objects: Option<&'a Preserved>,
    relocations: Vec<InstructionTarget>,
    /// Each address in `__text` that is built or loaded from, after the instruction that does so.
    built: Vec<(Addr, Addr)>,
    indirect: Vec<(Addr, Reg)>,
    found: Findings,
}

/// Marks the words that a scan has to look at.
pub fn notable(code: &Code) -> Marks {
    code.mark(|word| {
        let is_relative = Insn::is_adr_or_adrp(word) | Insn::is_literal(word);
        Flow::in_branch_group(word) | is_relative | is_unallocated(word) | (word >> 16 == 0)
    })
}

pub fn scan(around: &Surroundings, code: &Code, notable: &Marks, piece: &Piece, has_objects: bool) -> Result<Findings> {
    let objects = around.preserved.filter(|_| has_objects && piece.rigid != Some(Reason::LinkerCode));
    let relocations = match objects {
        Some(objects) => objects.instruction_targets_in(piece.range.clone()).collect(),
        None => Vec::new(),
    };
    let found = Findings { rigid: piece.rigid, ..Findings::default() };
    let (built, indirect) = (Vec::new(), Vec::new());
    let mut scan = Scan { around, code, range: &piece.range, objects, relocations, built, indirect, found };
    scan.words(notable, has_objects)?;
    scan.page_offsets()?;
    scan.indirect_branches()?;
    scan.found.unnamed.sort_unstable();
    Ok(scan.found)
}

impl Scan<'_> {
    fn hold(&mut self, reason: Reason) {
        self.found.rigid.get_or_insert(reason);
    }

    fn keep_as_data(&mut self, at: Addr) {
        self.found.ops.push((at, Op::Plain(self.code.word(at))));
        self.hold(Reason::DataInCode);
    }

    fn build(&mut self, at: Addr, target: Addr) {
        if self.around.text.start <= target && target <= self.around.text.end {
            self.built.push((at, target));
        }
    }

    fn words(&mut self, notable: &Marks, from_compiler: bool) -> Result<()> {
        let data = within(self.around.data, self.range, |&at| at);
        data.iter().for_each(|&at| self.keep_as_data(at));
        let mut next_relocation = 0;
        let promised = self.around.preserved.is_none() && from_compiler;
        for at in self.code.marked(notable, self.range) {
            let word = self.code.word(at);
            let stays_inside = Flow::is_direct_branch(word) & self.range.contains(&at.offset(Flow::distance(word)));
            if stays_inside || data.binary_search(&at).is_ok() {
                continue;
            } else if let Op::Relative { target, .. } = Op::decode(word, at) {
                next_relocation += self.relocations[next_relocation..].iter().take_while(|one| one.place < at).count();
                let relocation = self.relocations.get(next_relocation).filter(|one| one.place == at).copied();
                self.relative(at, word, target, relocation)?;
            } else {
                match Flow::of(word) {
                    Flow::JumpTo(reg) => self.indirect.push((at, reg)),
                    flow if flow == Flow::Unknown || is_unallocated(word) => {
                        if promised && !is_table_entry(word) {
                            bail!(Refused, "the word at {at} is no instruction that a compiler emits");
                        }
                        self.hold(Reason::DataInCode);
                    }
                    Flow::Trap if at == self.range.start && is_table_entry(word) => self.hold(Reason::DataInCode),
                    _ => {}
                }
            }
        }
        Ok(())
    }

    fn relative(&mut self, at: Addr, word: u32, target: Addr, relocation: Option<InstructionTarget>) -> Result<()> {
        let (inside, flow) = (self.range.contains(&target) && !is_adrp(word), Flow::of(word));
        if !inside && relocation.is_none() && self.objects.is_some_and(|objects| objects.original(at).is_none()) {
            self.keep_as_data(at);
            // It may also be an instruction that the assembler resolved, as for `ldr x0, =constant`.
            let origin = |at| self.objects.and_then(|objects| input_section(objects, at));
            if !is_adrp(word) && origin(at) == origin(target) {
                self.found.spans.push(at.min(target)..at.max(target));
            }
            return Ok(());
        }
        match flow {
            _ if is_adrp(word) => self.page(at, target, relocation)?,
            Flow::Next => self.build(at, target),
            Flow::Call(_) if inside && target != self.range.start => self.hold(Reason::SeveralEntries),
            _ if inside => {}
            Flow::Branch(_) => {
                self.hold(Reason::SeveralEntries);
                self.found.entered.push(target);
            }
            _ if self.around.text.contains(&target) && self.around.text_pieces.starting_at(target).is_none() => {
                self.found.entered.push(target);
            }
            _ => {}
        }
        Ok(())
    }

    fn page(&mut self, at: Addr, page: Addr, relocation: Option<InstructionTarget>) -> Result<()> {
        let (image, text_end) = (self.around.image, self.around.text.end);
        let end = image.segments.last().map_or(text_end, |last| last.range().end);
        if page < image.base() || page > end {
            bail!(Refused, "the adrp at {at} gives a page outside the image");
        }
        if page >= text_end {
            return Ok(());
        }
        let Some(relocation) = relocation.filter(|relocation| relocation.target.page() == page) else {
            return self.untold_page(at);
        };
        let word = self.code.op(at).word();
        self.found.ops.push((at, Op::Relative { word, target: relocation.target.min(text_end) }));
        if relocation.target < text_end {
            let users = pages::users(self.code, self.range, at, Reg::at(word, 0)).offsets;
            let is_relocated = |user| self.relocations.binary_search_by_key(&user, |one| one.place).is_ok();
            if let Some((user, _)) = users.iter().find(|(user, _)| !is_relocated(*user)) {
                bail!(Refused, "the instruction at {user} adds an offset with no relocation to a page of code");
            }
        }
        Ok(())
    }

    /// An `adrp` that no relocation explains.
    fn untold_page(&mut self, at: Addr) -> Result<()> {
        for (place, op) in pages::tie(self.code, self.range, at, self.around.text.end)? {
            if let (Op::Relative { target, .. } | Op::Offset { target, .. }, true) = (op, place != at) {
                self.build(place, target);
            }
            self.found.ops.push((place, op));
        }
        Ok(())
    }

    fn page_offsets(&mut self) -> Result<()> {
        let Some(objects) = self.objects else { return self.reconcile_users() };
        for index in 0..self.relocations.len() {
            let InstructionTarget { place, target, field: InstructionField::PageOff12 } = self.relocations[index]
            else {
                continue;
            };
            if target >= self.around.text.end {
                self.found.unnamed.extend(unnamed_range(objects, target));
            } else if pages::is_offset(self.code.word(place)) {
                if objects.original(place).is_some() {
                    bail!(Refused, "the address in code at {place} has been rewritten in an unknown way");
                }
                self.found.ops.push((place, Op::offset(self.code.word(place), target)));
            }
            if pages::is_offset(self.code.word(place)) {
                self.build(place, target);
            }
        }
        self.reconcile_users()
    }

    /// Several `adrp`s may reach one user. They have to agree on its address, and an `adr` suits all.
    fn reconcile_users(&mut self) -> Result<()> {
        self.built.sort_unstable();
        self.built.dedup();
        if let Some(pair) = self.built.windows(2).find(|pair| pair[0].0 == pair[1].0) {
            bail!(Refused, "the instruction at {} adds its offset to more than one page of code", pair[0].0);
        }
        self.found.ops.sort_by_key(|&(at, op)| (at, op.as_adr().is_some()));
        Ok(())
    }

    fn indirect_branches(&mut self) -> Result<()> {
        let (mut dispatches, mut computed) = (Vec::new(), None);
        for &(at, reg) in &self.indirect {
            let Some(sum) = sum_before(self.code, self.range, at, reg) else { continue };
            match Dispatch::recognise(self.code, self.range, sum, at) {
                Some(dispatch) => dispatches.push(dispatch),
                None => computed = Some(at),
            }
        }
        let in_dispatch = |at: Addr| dispatches.binary_search_by_key(&at, |dispatch| dispatch.start).is_ok();
        self.found.taken = self.built.iter().filter(|(at, _)| !in_dispatch(*at)).map(|&(_, target)| target).collect();
        let takes_own = self.found.taken.iter().any(|target| self.range.contains(target));
        if let Some(at) = computed {
            // Its table would count from somewhere else than this function, and so change.
            if self.around.preserved.is_none() && !takes_own {
                bail!(Refused, "the branch at {at} goes to a sum, and its table cannot be found");
            }
            self.hold(Reason::ComputedBranch);
        }
        if takes_own && !self.indirect.is_empty() {
            self.hold(Reason::AddressTaken);
        }
        if !dispatches.is_empty() && self.found.rigid.is_none() {
            match self.jump_tables(&dispatches) {
                Some(tables) => self.found.tables = tables,
                None => self.hold(Reason::JumpTable),
            }
        }
        Ok(())
    }

    fn jump_tables(&self, dispatches: &[Dispatch]) -> Option<Vec<JumpTable>> {
        let search = Search {
            image: self.around.image,
            code: self.code,
            function: self.range,
            relocations: &self.relocations,
            unnamed_data: &self.objects?.unnamed_data,
            pads: within(self.around.pads, self.range, |&pad| pad),
        };
        search.tables(dispatches)
    }
}

/// The start of the range of unnamed data that holds an address.
pub fn unnamed_range(preserved: &Preserved, at: Addr) -> Option<Addr> {
    let ranges = &preserved.unnamed_data;
    if !(ranges.first()?.start..ranges.last()?.end).contains(&at) {
        return None;
    }
    ranges[..ranges.partition_point(|range| range.start <= at)]
        .last()
        .filter(|range| at < range.end)
        .map(|one| one.start)
}

/// Whether a word is in no group of the base instruction set, or is a small negative number.
#[inline]
fn is_unallocated(word: u32) -> bool {
    (word >> 27 & 3 == 0) & (word >> 16 != 0) | (word >> 20 == 0xfff)
}
