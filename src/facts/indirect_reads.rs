//! Finds reads of the program's own code in which no instruction builds an address of code. Such a read
//! starts from a pointer in data, from the Mach-O header, or from the section name `__text`.
//!
//! Nearly every address that a program builds is an address of data, so each is followed for only a few
//! instructions. If it yields a pointer to code, the [`Tracer`] takes over. Like the tracer, this module
//! finds evidence against rewriting and proves nothing.

use std::ops::Range;

use foldhash::HashMap;
use memchr::memmem;

use super::addresses::{Finding, Tracer};
use super::imports::Imports;
use crate::addr::Addr;
use crate::arm64::convention::{ARGUMENTS, CALLEE_SAVED_VARIABLES, RESULT};
use crate::arm64::{Effects, Flow, Insn, MemOp, Reg, RegSet, Transfer, ignores_register};
use crate::candidates::Piece;
use crate::read::input::warm;
use crate::read::runtime::Fixups;
use crate::read::{Code, Image, Pos};

/// How many instructions are followed after an address is built.
const WINDOW: usize = 24;
/// How many functions are followed of those that the program stores in one global.
const TARGETS: usize = 2;
const HEADER_SIZE: i64 = 32;

pub struct IndirectReads<'a> {
    code: &'a Code<'a>,
    fixups: &'a Fixups<'a>,
    imports: &'a Imports,
    header: Addr,
    /// The sections whose pointers never change.
    constants: Vec<Range<Addr>>,
    /// The address of the string `__text`.
    name: Option<Addr>,
    /// The pages worth following an `adrp` into. Each has one bit for every 64 bytes that hold a pointer to code.
    pages: HashMap<Addr, u64>,
    /// The addresses in code that the program is seen to store in each global.
    assigned: HashMap<Addr, Vec<Addr>>,
}

/// The addresses that registers hold on one path.
struct Held {
    regs: RegSet,
    values: [Addr; 32],
    /// The base register and offset of one stack slot, and the address that was spilled to it.
    spilled: Option<(Reg, i64, Addr)>,
}

impl<'a> IndirectReads<'a> {
    /// `found` is the tracer's findings for the code addresses that instructions build directly.
    pub fn new(
        image: &Image<'_>,
        code: &'a Code<'a>,
        fixups: &'a Fixups<'a>,
        imports: &'a Imports,
        found: &[Finding],
    ) -> Self {
        let mut strings = image.sections.iter().filter(|section| section.name == b"__cstring");
        let name = strings.find_map(|section| {
            let starts_string = |&at: &usize| at == 0 || section.data[at - 1] == 0;
            Some(section.addr + memmem::find_iter(section.data, b"__text\0").find(starts_string)? as u64)
        });
        let header = image.base();
        let mut pages: HashMap<_, _> = name.into_iter().chain([header]).map(|addr| (addr.page(), 0)).collect();
        for rebases in fixups.rebases.chunk_by(|a, b| a.place.page() == b.place.page()) {
            let to_code = rebases.iter().filter(|rebase| code.pos_of(rebase.target).is_some());
            let lines = to_code.fold(0, |lines, rebase| lines | 1 << line_of(rebase.place));
            pages.extend((lines != 0).then_some((rebases[0].place.page(), lines)));
        }
        let mut assigned: HashMap<_, Vec<_>> = HashMap::default();
        for finding in found {
            if let Finding::Assigned { place, addr } = *finding {
                *pages.entry(place.page()).or_default() |= 1 << line_of(place);
                let targets = assigned.entry(place).or_default();
                targets.extend((targets.len() < TARGETS && !targets.contains(&addr)).then_some(addr));
            }
        }
        let constants = image.sections.iter().filter(|section| matches!(section.name, b"__const" | b"__got"));
        let constants = constants.map(|section| section.range()).collect();
        Self { code, fixups, imports, header, constants, name, pages, assigned }
    }

    /// Follows the result of each `adrp`, `adr` and literal load in `piece`.
    pub fn follow_all(&self, piece: &Piece, tracer: &mut Tracer<'_>) {
        warm(self.code.words(piece.range.clone()));
        let is_page = |pos: u32| matches!(Insn::decode(self.code.word(pos as Pos), Addr(0)), Insn::Adrp { .. });
        let others = piece.code_references.iter().filter(|&&pos| !is_page(pos));
        piece.pages.iter().chain(others).for_each(|&pos| self.follow(pos as Pos, tracer));
    }

    #[inline]
    fn follow(&self, origin: Pos, tracer: &mut Tracer<'_>) {
        let insn = Insn::decode(self.code.word(origin), self.code.addr_of(origin));
        if matches!(insn, Insn::Adrp { page, .. } if !self.pages.contains_key(&page)) {
            return;
        }
        tracer.start_path(origin);
        match insn {
            Insn::Adrp { rd, page } => self.walk(origin, rd, page, tracer),
            Insn::Adr { rd, target } if self.note_address(origin, rd, target, tracer) => {
                self.walk(origin, rd, target, tracer)
            }
            Insn::Literal { op: MemOp::LOAD_X, rt, target } => self.note_load(origin, origin, rt, target, tracer),
            _ => {}
        }
    }

    /// Follows `addr` from `origin` along one path, entering the calls that are passed an address.
    fn walk(&self, origin: Pos, reg: Reg, addr: Addr, tracer: &mut Tracer<'_>) {
        let (code, mut pos) = (self.code, origin);
        let mut held = Held { regs: RegSet::of(reg), values: [addr; 32], spilled: None };
        for _ in 0..WINDOW {
            let next = match Flow::of(code.word(pos)) {
                Flow::Jump(distance) => code.target(pos, distance),
                Flow::Call(distance) if held.regs.intersects(ARGUMENTS) => code.target(pos, distance),
                flow => {
                    if matches!(flow, Flow::Call(_) | Flow::CallTo(_)) {
                        held.regs = held.regs & CALLEE_SAVED_VARIABLES;
                    }
                    (flow.falls_through() && !code.is_bound(pos + 1)).then_some(pos + 1)
                }
            };
            let Some(next) = next.filter(|_| !held.regs.is_empty()) else { return };
            if next != pos + 1 || Flow::is_call(code.word(pos)) && held.regs.intersects(ARGUMENTS) {
                tracer.extend_path(pos, next);
            }
            pos = next;
            if held.spilled.is_some() || !held.regs.iter().all(|reg| ignores_register(code.word(pos), reg)) {
                self.step(origin, pos, &mut held, tracer);
            }
        }
    }

    fn step(&self, origin: Pos, pos: Pos, held: &mut Held, tracer: &mut Tracer<'_>) {
        let word = self.code.word(pos);
        let value = |reg: Reg| held.regs.contains(reg).then(|| held.values[reg.index()]);
        let mut result = None;
        match Insn::decode(word, Addr(0)) {
            Insn::Add { rd, rn, imm } if let Some(base) = value(rn) => {
                result = Some((rd, base.offset(imm))).filter(|&(_, sum)| self.note_address(pos, rd, sum, tracer));
            }
            Insn::Move { rd, rm } => result = value(rm).map(|addr| (rd, addr)),
            _ => match Transfer::decode(word) {
                Some(store) if store.is_in_frame() && !store.is_load => {
                    let spilled = store.fields().find_map(|(reg, slot)| Some((store.base, slot, value(reg)?)));
                    held.spilled = spilled.or(held.spilled);
                }
                Some(load)
                    if load.is_load
                        && let Some(base) = value(load.base) =>
                {
                    load.fields()
                        .for_each(|(reg, offset)| self.note_load(origin, pos, reg, base.offset(offset), tracer));
                }
                Some(load) if load.is_load => {
                    let spilled = held.spilled.filter(|spilled| spilled.0 == load.base);
                    result = spilled.and_then(|(_, slot, addr)| Some((load.at(slot)?, addr)));
                }
                _ => {}
            },
        }
        held.regs = held.regs - Effects::of(word).clobbers;
        if let Some((reg, addr)) = result {
            held.regs |= RegSet::of(reg);
            held.values[reg.index()] = addr;
        }
    }

    /// Checks whether `addr`, which `pos` builds, starts a read of the whole image. Returns whether a
    /// pointer to code lies near `addr`.
    fn note_address(&self, pos: Pos, reg: Reg, addr: Addr, tracer: &mut Tracer<'_>) -> bool {
        if addr == self.header && tracer.scans_from_header(pos, reg, addr, false)
            || Some(addr) == self.name && self.reads_own_section(pos, tracer)
        {
            tracer.findings.push(Finding::ScannedFromHeader { addr: self.header, sure: true });
        }
        self.may_point_at_code(addr) || self.may_point_at_code(addr + 64)
    }

    fn may_point_at_code(&self, place: Addr) -> bool {
        self.pages.get(&place.page()).is_some_and(|lines| lines >> line_of(place) & 1 == 1)
    }

    /// Traces each pointer to code that `pos` may load from `place` into `reg`.
    fn note_load(&self, origin: Pos, pos: Pos, reg: Reg, place: Addr, tracer: &mut Tracer<'_>) {
        if !self.may_point_at_code(place) {
            return;
        }
        let is_constant = self.constants.iter().any(|range| range.contains(&place));
        let assigned = self.assigned.get(&place).into_iter().flatten().copied();
        for target in self.fixups.rebase_at(place).map(|rebase| rebase.target).into_iter().chain(assigned) {
            if tracer.trace_pointer(pos, reg, place, target, is_constant) {
                tracer.findings.extend([origin, pos].map(|pos| Finding::LoadsCodePointer(self.code.addr_of(pos))));
            }
        }
    }

    /// Whether the function that names `__text` at `pos` goes on to read that section. It does if it also
    /// takes its own header, or asks the system for an image and reads that in sequence. The name alone
    /// proves nothing: profilers only look the section up, and linkers read it in other files.
    fn reads_own_section(&self, pos: Pos, tracer: &mut Tracer<'_>) -> bool {
        const NEAR: usize = 512;
        let (code, function) = (self.code, self.code.function_around(pos));
        let (mut finds_image, mut hashes) = (false, false);
        (function.start.max(pos.saturating_sub(NEAR))..function.end.min(pos + NEAR)).any(|pos| {
            let (word, addr) = (code.word(pos), code.addr_of(pos));
            match (Insn::decode(word, addr), Flow::of(word)) {
                (Insn::Adr { target, .. }, _) => target == self.header,
                (Insn::Adrp { rd, page }, _) if page == self.header => {
                    let mut rest = (pos + 1..function.end).take(WINDOW).map(|pos| Insn::decode(code.word(pos), addr));
                    rest.find_map(|user| user.offset_from(rd)).is_some_and(|offset| offset <= HEADER_SIZE)
                }
                (_, Flow::Call(distance) | Flow::Jump(distance)) => {
                    let behaviour = self.imports.behind(addr.offset(distance));
                    (finds_image, hashes) = (finds_image || behaviour.finds_image, hashes || behaviour.hashes);
                    finds_image && hashes
                        || behaviour.finds_image && tracer.scans_from_header(pos, RESULT, self.header, true)
                }
                _ => false,
            }
        })
    }
}

/// The index of the 64-byte line that holds `addr` within its page.
fn line_of(addr: Addr) -> u64 {
    addr.0 / 64 % 64
}
