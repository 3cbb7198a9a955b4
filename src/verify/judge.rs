//! The verdict on each changed word.
//!
//! Imagine both versions running in lockstep. Each register is either equal in the two or differs, and only
//! a changed word can start a difference. So the versions behave alike if each changed word makes the same
//! memory access in both, and each register that it writes is either equal afterwards or never read.

use rayon::prelude::*;

use super::code::{Pos, Side};
use super::program::Program;
use super::reads::{Reads, Subject};
use super::report::{Cause, Reason, Region, Verdict, Word};
use super::values::{Gap, Value, Values, base_of};
use crate::addr::Addr;
use crate::arm64::{Effects, Flow, Insn, MemOp, Reg};

/// What a caller wants to know.
#[derive(Clone, Copy, PartialEq)]
pub enum Wanted {
    /// The verdict on every word.
    Everything,
    /// Only the words that fail. With `strict`, a word that is only assumed fails too.
    Failures { strict: bool },
}

/// Judges the words at `changes`, which must be ascending.
pub fn judge(program: &Program<'_>, changes: &[Pos], wanted: Wanted) -> Vec<Region> {
    let judged = shares(program, changes).into_par_iter().with_max_len(1).flat_map_iter(|share| {
        let mut judge = Judge { program, values: Values::new(program), reads: Reads::new(program) };
        share.iter().map(move |&pos| judge.word(pos))
    });
    let Wanted::Failures { strict } = wanted else { return regions(judged.collect(), changes) };
    judged
        .map(|judged| judged.word)
        .filter(|word| !word.verdict.passes(strict))
        .map(|word| Region { words: vec![word] })
        .collect()
}

/// Cuts the changes into shares, each of which caches its own answers. A fixed number of shares keeps the work linear,
/// and makes it the same for any number of threads. A share holds whole functions, whose changes share
/// most of their answers.
fn shares<'a>(program: &Program<'_>, mut changes: &'a [Pos]) -> Vec<&'a [Pos]> {
    const SHARES: usize = 32;
    const SMALLEST_SHARE: usize = 512;
    let (size, mut shares) = (changes.len().div_ceil(SHARES).max(SMALLEST_SHARE), Vec::new());
    while let Some(&last) = changes.get(size).or(changes.last()) {
        let end = program.code.function(last).end;
        let (share, rest) = changes.split_at(changes.partition_point(|&pos| pos < end));
        shares.push(share);
        changes = rest;
    }
    shares
}

struct Judged {
    word: Word,
    /// The changed word, if any, whose address this one used.
    source: Option<Pos>,
}

/// Groups the judged words into regions. A word joins the region of the changed word whose address it uses.
fn regions(judged: Vec<Judged>, changes: &[Pos]) -> Vec<Region> {
    let mut groups = Groups((0..changes.len()).collect());
    for (index, &Judged { source, .. }) in judged.iter().enumerate() {
        if let Some(source) = source {
            let is_previous = index > 0 && changes[index - 1] == source;
            groups.merge(index, if is_previous { index - 1 } else { changes.partition_point(|&pos| pos < source) });
        }
    }
    let (mut regions, mut region_of) = (Vec::<Region>::new(), vec![0; judged.len()]);
    for (index, Judged { word, .. }) in judged.into_iter().enumerate() {
        let first = groups.first(index);
        if first == index {
            region_of[first] = regions.len();
            regions.push(Region { words: Vec::with_capacity(2) });
        }
        regions[region_of[first]].words.push(word);
    }
    regions
}

/// A union-find structure over indices. The least index of each set represents it.
struct Groups(Vec<usize>);

impl Groups {
    fn first(&mut self, mut index: usize) -> usize {
        while self.0[index] != index {
            self.0[index] = self.0[self.0[index]];
            index = self.0[index];
        }
        index
    }

    fn merge(&mut self, one: usize, another: usize) {
        let (one, another) = (self.first(one), self.first(another));
        self.0[one.max(another)] = one.min(another);
    }
}

/// One version of a changed word.
struct Version {
    side: Side,
    insn: Insn,
    /// The address that the instruction builds or accesses.
    address: Value,
    /// The same as `address`, except that for a load from a constant GOT slot it is the address in the slot.
    result: Value,
    /// Whether the instruction has no effect other than writing an address to a register. A `nop` is pure too.
    pure: bool,
}

impl Version {
    fn access(&self) -> Option<(MemOp, Reg)> {
        match self.insn {
            Insn::Access { op, rt, .. } | Insn::Literal { op, rt, .. } => Some((op, rt)),
            _ => None,
        }
    }

    /// The register that a pure instruction writes.
    fn destination(&self) -> Option<Reg> {
        match self.insn {
            Insn::Adrp { rd, .. } | Insn::Adr { rd, .. } | Insn::Add { rd, .. } | Insn::Move { rd, .. } => Some(rd),
            _ => self.access().map(|(_, rt)| rt),
        }
    }

    fn unknown_base(&self) -> Option<Verdict> {
        let reg = base_of(self.insn).filter(|_| self.address.addr().is_none())?;
        Some(Verdict::Wrong(Reason { cause: Cause::UnknownAddress, reg: Some(reg), at: None }))
    }
}

fn wrong(cause: Cause) -> Verdict {
    Verdict::Wrong(Reason { cause, reg: None, at: None })
}

struct Judge<'a> {
    program: &'a Program<'a>,
    values: Values<'a>,
    reads: Reads<'a>,
}

impl Judge<'_> {
    /// Judges the word at `pos`.
    fn word(&mut self, pos: Pos) -> Judged {
        let code = self.program.code;
        let (old, new) = (self.version(Side::Before, pos), self.version(Side::After, pos));
        let addr = code.addr(pos);
        let verdict = self.protection(pos, addr).map_or_else(|| self.compare(pos, &old, &new), wrong);
        let (before, after) = (code.word(Side::Before, pos), code.word(Side::After, pos));
        Judged { word: Word { addr, before, after, target: old.result.addr(), verdict }, source: old.address.source }
    }

    fn protection(&self, pos: Pos, addr: Addr) -> Option<Cause> {
        if self.program.self_hashed.iter().any(|module| module.contains(&addr)) {
            return Some(Cause::SelfHashed);
        }
        (!self.program.code.is_instruction(pos) || self.program.accessed.get(pos)).then_some(Cause::Data)
    }

    fn version(&mut self, side: Side, pos: Pos) -> Version {
        let insn = self.program.code.insn(side, pos);
        let mut address = self.values.address(side, pos, insn);
        // An address that the original accesses belongs to the object found there, however it was derived.
        address.is_biased &= side == Side::After || !matches!(insn, Insn::Access { .. });
        let mut version = Version { side, insn, address, result: address, pure: insn != Insn::Other };
        if let Some((op, _)) = version.access() {
            let loaded = (op == MemOp::LOAD_X).then(|| self.values.loaded_from(address));
            let constant = loaded.filter(|loaded| loaded.addr().is_some());
            (version.pure, version.result) = (constant.is_some(), constant.unwrap_or(address));
        }
        version
    }

    fn compare(&mut self, pos: Pos, old: &Version, new: &Version) -> Verdict {
        if old.pure && new.pure {
            return self.compare_registers(pos, old, new);
        }
        let unknown_base = old.unknown_base().or(new.unknown_base());
        match (old.access(), new.access()) {
            _ if old.insn == Insn::Other || new.insn == Insn::Other => wrong(Cause::NotUnderstood),
            (one, another) if one != another => wrong(Cause::DifferentOperation),
            _ => self.equal(old.address, new.address).or(unknown_base).unwrap_or(wrong(Cause::DifferentAddress)),
        }
    }

    fn compare_registers(&mut self, pos: Pos, old: &Version, new: &Version) -> Verdict {
        let (one, another) = (old.destination(), new.destination());
        if [one, another].contains(&Some(Reg::SP_OR_ZR)) {
            let both_set_sp = one == another && matches!((old.insn, new.insn), (Insn::Add { .. }, Insn::Add { .. }));
            return self.equal(old.result, new.result).filter(|_| both_set_sp).unwrap_or(wrong(Cause::NotUnderstood));
        }
        // A load from a GOT slot may be dropped or added only if its address is certain to be that slot.
        let slots = [old, new].map(|version| self.proved_except(version.access().and(version.address.gap)));
        let written = [one, another.filter(|_| one != another)].into_iter().flatten();
        written.map(|reg| self.compare_register(pos, reg, old, new)).chain(slots).max().unwrap_or(Verdict::Proved)
    }

    /// Judges one written register by the better of two arguments: that it is equal after `pos`, or that it
    /// is never read.
    fn compare_register(&mut self, pos: Pos, reg: Reg, old: &Version, new: &Version) -> Verdict {
        let (old_writes, new_writes) = (old.destination() == Some(reg), new.destination() == Some(reg));
        if old_writes && new_writes {
            let equal = self.equal(old.result, new.result);
            if equal == Some(Verdict::Proved) {
                return Verdict::Proved;
            }
            let unread = self.unread(pos, reg, old, new);
            return equal.or(old.unknown_base()).or(new.unknown_base()).map_or(unread, |equal| match unread {
                Verdict::Wrong(_) => equal,
                _ => equal.min(unread),
            });
        }
        // Only one version writes the register. Search forward first, as that is far shorter and usually
        // settles it.
        let unread = self.unread(pos, reg, old, new);
        if unread == Verdict::Proved {
            return unread;
        }
        let (writer, other) = if old_writes { (old, new) } else { (new, old) };
        let kept = self.values.held(other.side, pos, reg);
        self.equal(writer.result, kept).map_or(unread, |equal| equal.min(unread))
    }

    /// Whether a difference in `reg` after `pos` goes unread.
    ///
    /// A possible read is assumed not to happen only if the value is an intermediate that other changed
    /// words have consumed. Any other value was built for some reader. If the search finds none, the reader
    /// must be in the code that it cannot see.
    fn unread(&mut self, pos: Pos, reg: Reg, old: &Version, new: &Version) -> Verdict {
        let bare_page = matches!(old.insn, Insn::Adrp { rd, .. } if rd == reg);
        let fate = self.reads.after(pos, Subject::new(reg, bare_page));
        let consumed = (old.destination() != Some(reg) || fate.old_value_consumed)
            && (new.destination() != Some(reg) || fate.new_value_consumed);
        match (fate.read, fate.doubt) {
            (Some(at), _) if consumed && self.may_be_filler(at, reg) => {
                Verdict::Assumed(self.reason(Gap { cause: Cause::ReadAsFiller, reg, at }))
            }
            (Some(at), _) => Verdict::Wrong(self.reason(Gap { cause: Cause::Read, reg, at })),
            (None, Some((cause, at))) if consumed => Verdict::Assumed(self.reason(Gap { cause, reg, at })),
            (None, Some((cause, at))) => Verdict::Wrong(self.reason(Gap { cause, reg, at })),
            (None, None) => Verdict::Proved,
        }
    }

    /// Whether `reader` may be copying an undefined value. Compilers leave a value undefined on some paths,
    /// such as the payload of an empty option, and then move whatever the register holds. Such a reader
    /// does not use the register as an address, and does not find the same address in it on every path.
    fn may_be_filler(&mut self, reader: Pos, reg: Reg) -> bool {
        let code = self.program.code;
        let as_address = Effects::memory_base(code.word(Side::Before, reader)) == Some(reg)
            || matches!(code.insn(Side::Before, reader), Insn::Add { .. })
            || matches!(code.flow(reader), Flow::JumpTo(_) | Flow::CallTo(_) | Flow::Return);
        !as_address && self.values.held(Side::Before, reader, reg).addr().is_none()
    }

    /// The verdict on two values being equal. `None` unless both are known and are the same address.
    fn equal(&self, one: Value, another: Value) -> Option<Verdict> {
        let addr = one.addr().filter(|&addr| Some(addr) == another.addr())?;
        let is_page = one.is_bare_page() || another.is_bare_page();
        if one.is_biased || another.is_biased || is_page && !self.program.geometry.page_keeps_distance(addr, addr) {
            return Some(wrong(Cause::Provenance));
        }
        Some(self.proved_except(one.gap.or(another.gap)))
    }

    /// The verdict on a proof that is complete except for `gap`.
    fn proved_except(&self, gap: Option<Gap>) -> Verdict {
        gap.map_or(Verdict::Proved, |gap| Verdict::Assumed(self.reason(gap)))
    }

    fn reason(&self, gap: Gap) -> Reason {
        Reason { cause: gap.cause, reg: Some(gap.reg), at: Some(self.program.code.addr(gap.at)) }
    }
}
