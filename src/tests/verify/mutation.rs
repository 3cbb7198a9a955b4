//! Seeded changes of meaning to rewritten code, all of which the verifier must reject.
//!
//! Not every change to a word changes meaning: the register may be dead, or hold that value already.
//! So a mutant counts only with a witness, found without the verifier. The rewritten code and the
//! mutant are run side by side along one random path, until one of them
//!
//! - accesses memory in another way than the other, or gives an instruction another input; or
//! - passes or returns another value where the compiler built an address that nothing else read.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, Hash};

use fastrand::Rng;

use crate::arm64::{Effects, Flow, Insn, MemOp, NOP, Reg, RegSet, disassemble};
use crate::read::runtime::Fixups;
use crate::read::{Image, function_starts};
use crate::{Addr, Patched, sign, verify};
use rayon::prelude::*;

const ARGUMENTS: RegSet = RegSet::span(0, 7);
const RESULTS: RegSet = RegSet::span(0, 1);
const CALLEE_SAVED: RegSet = RegSet::span(19, 29);
/// How many instructions a path has before the mutated word, and after it.
const PATH: usize = 200;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Target,
    Width,
    Register,
    Base,
    Nop,
    /// One word of a rewrite is left as it was.
    HalfApplied,
}

pub const KINDS: [Kind; 6] = [Kind::Target, Kind::Width, Kind::Register, Kind::Base, Kind::Nop, Kind::HalfApplied];

/// Where a mutant first shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Witness {
    Access,
    Input,
    Argument,
    Result,
}

struct Mutant {
    kind: Kind,
    addr: Addr,
    word: u32,
    witness: Witness,
}

/// Requires `count` distinct mutants of `after` to be rejected, and says what they were.
pub fn reject_mutants(before: &[u8], after: &[u8], count: usize, seed: &str) -> BTreeMap<(Kind, Witness), usize> {
    assert!(verify::files(before, after).unwrap().counts().passes(false));
    let (pair, mut random) = (Pair::new(before, after), Rng::with_seed(hash(seed)));
    let mut mutants = BTreeMap::new();
    for attempt in 0..count * 200 {
        if mutants.len() < count {
            let mutant = pair.mutant(KINDS[attempt % KINDS.len()], &mut random);
            mutants.extend(mutant.map(|mutant| ((mutant.addr, mutant.word), mutant)));
        }
    }
    assert_eq!(mutants.len(), count, "too few mutants have a witness");
    let missed: Vec<String> = mutants.par_iter().filter_map(|(_, mutant)| pair.miss(mutant)).collect();
    assert!(missed.is_empty(), "{} of {count} mutants were accepted:\n{}", missed.len(), missed.join("\n"));
    let mut tally = BTreeMap::new();
    mutants.values().for_each(|mutant| *tally.entry((mutant.kind, mutant.witness)).or_default() += 1);
    tally
}

pub struct Pair<'a> {
    before: Image<'a>,
    after: Image<'a>,
    fixups: Fixups<'a>,
    starts: Vec<Addr>,
    rewritten: Vec<Addr>,
}

impl<'a> Pair<'a> {
    pub fn new(before: &'a [u8], after: &'a [u8]) -> Self {
        let (before, after) = (Image::parse(before).unwrap(), Image::parse(after).unwrap());
        let text = before.section("__TEXT", "__text").unwrap();
        let words = (0..text.size).step_by(4).map(|offset| text.addr + offset);
        let rewritten = words.filter(|&addr| before.word_at(addr) != after.word_at(addr)).collect();
        Self {
            fixups: Fixups::parse(&before).unwrap(),
            starts: function_starts(&before).unwrap(),
            before,
            after,
            rewritten,
        }
    }

    /// A description of the mutant if, signed again, it is not rejected for its code.
    fn miss(&self, &Mutant { kind, addr, word, witness }: &Mutant) -> Option<String> {
        let mut mutated = Patched::new(self.after.data);
        mutated.put(self.after.offset_of(addr).unwrap(), &word.to_le_bytes());
        sign::update(&self.after, &mut mutated, false).unwrap();
        let report = verify::files(self.before.data, &mutated.to_vec()).unwrap();
        assert_eq!(report.slices[0].faults, [], "only the code may give a mutant away");
        let was = disassemble(self.after.word_at(addr).unwrap(), addr);
        report
            .counts()
            .passes(false)
            .then(|| format!("{addr} {kind:?} {witness:?}: {was} -> {}", disassemble(word, addr)))
    }

    /// A change to a rewritten word or its neighbour, if one is made and has a witness.
    fn mutant(&self, kind: Kind, random: &mut Rng) -> Option<Mutant> {
        let addr = random.choice(&self.rewritten)?.offset(random.choice([-4, 0, 0, 0, 4])?);
        let old = self.after.word_at(addr)?;
        let insn = Some(Insn::decode(old, addr)).filter(|&insn| insn != Insn::Other)?;
        let word = match kind {
            Kind::HalfApplied => self.before.word_at(addr)?,
            _ if insn == Insn::Nop => return None,
            Kind::Nop => NOP,
            Kind::Target => retarget(insn, random)?.encode(addr)?,
            Kind::Width => resize(insn, old, random)?.encode(addr)?,
            Kind::Register => old ^ random.u32(1..32),
            Kind::Base if matches!(insn, Insn::Add { .. } | Insn::Access { .. }) => old ^ random.u32(1..32) << 5,
            Kind::Base => return None,
        };
        Some(Mutant { kind, addr, word, witness: self.witness(addr, word, random)? })
    }

    /// Where the code first behaves otherwise, if the word at `site` is `mutated`.
    pub fn witness(&self, site: Addr, mutated: u32, random: &mut Rng) -> Option<Witness> {
        let (mut good, mut unread) = self.run_up_to(site)?;
        let (mut bad, mut pc, mut calls) = (good, site, Vec::new());
        for _ in 0..PATH {
            let word = self.after.word_at(pc)?;
            let differing = (0..31).filter(|&reg| good.0[reg] != bad.0[reg]).fold(0, |set, reg| set | 1 << reg);
            let (differing, effects) = (RegSet::from_bits(differing), Effects::of(word));
            let ends = effects == Effects::UNKNOWN || pc != site && differing.is_empty();
            // A callee that reads one of these may only be saving it.
            if ends || !calls.is_empty() && effects.reads.intersects(differing & CALLEE_SAVED) {
                return None;
            }
            let bad_word = if pc == site { mutated } else { word };
            if good.step(self, word, pc) != bad.step(self, bad_word, pc) {
                return Some(if Insn::decode(word, pc) == Insn::Other { Witness::Input } else { Witness::Access });
            }
            unread = self.unread_after(pc, unread);
            let (differing, next) = (differing & unread, pc + 4);
            pc = match Flow::of(word) {
                Flow::Branch(distance) if random.bool() => pc.offset(distance),
                Flow::Next | Flow::Branch(_) => next,
                Flow::Jump(distance) => pc.offset(distance),
                Flow::Call(distance) => {
                    calls.push(next);
                    pc.offset(distance)
                }
                Flow::CallTo(_) | Flow::JumpTo(Reg(16)) if differing.intersects(ARGUMENTS) => {
                    return Some(Witness::Argument);
                }
                Flow::Return if calls.is_empty() && differing.intersects(RESULTS) => return Some(Witness::Result),
                Flow::Return => calls.pop()?,
                _ => return None,
            };
        }
        None
    }

    /// Runs the straight line that ends at `site`. Unless that begins a function, an earlier block
    /// might have set the register that `site` sets to the same value, so the line must write it too.
    fn run_up_to(&self, site: Addr) -> Option<(Machine, RegSet)> {
        let is_start = |pc: Addr| self.starts.binary_search(&pc).is_ok();
        let flow = |pc: Addr| self.after.word_at(pc).map_or(Flow::Trap, Flow::of);
        let earlier =
            |&pc: &Addr| Some(pc.offset(-4)).filter(|&earlier| !is_start(pc) && flow(earlier).falls_through());
        let line: Vec<Addr> = std::iter::successors(Some(site), earlier).take(PATH).collect();
        let (mut machine, mut unread, mut written) = (Machine(std::array::from_fn(hash)), RegSet::NONE, RegSet::NONE);
        for &pc in line[1..].iter().rev() {
            let word = self.after.word_at(pc)?;
            machine.step(self, word, pc);
            (unread, written) = (self.unread_after(pc, unread), written | Effects::of(word).writes);
            if matches!(flow(pc), Flow::Call(_) | Flow::CallTo(_)) {
                (unread, written) = (RegSet::NONE, written | ARGUMENTS);
            }
        }
        let sets = Effects::of(self.after.word_at(site)?).writes | Effects::of(self.before.word_at(site)?).writes;
        (is_start(*line.last()?) || (sets - written).is_empty()).then_some((machine, unread))
    }

    /// The registers in which the original has a whole address that it has not read yet.
    fn unread_after(&self, pc: Addr, unread: RegSet) -> RegSet {
        let word = self.before.word_at(pc).unwrap();
        let effects = Effects::of(word);
        let builds = !matches!(Insn::decode(word, pc), Insn::Adrp { .. } | Insn::Other);
        (unread - effects.reads - effects.clobbers) | if builds { effects.writes } else { RegSet::NONE }
    }

    fn got_slot(&self, addr: u64) -> Option<u64> {
        self.before.section_at(Addr(addr)).filter(|section| section.name == b"__got")?;
        self.fixups.fixed_rebase_at(Addr(addr)).map(|rebase| rebase.pointer())
    }
}

pub fn retarget(mut insn: Insn, random: &mut Rng) -> Option<Insn> {
    let step: i64 = random.choice([1, 4, 8, 16, 256, 4096])? * random.choice([-1, 1])?;
    match &mut insn {
        Insn::Adrp { page, .. } => *page = page.offset(step.signum() * 4096),
        Insn::Adr { target, .. } | Insn::Literal { target, .. } => *target = target.offset(step),
        Insn::Add { imm: offset, .. } | Insn::Access { offset, .. } => *offset += step,
        _ => return None,
    }
    Some(insn)
}

/// The same access at the same address, of another width, extension or register file.
fn resize(mut insn: Insn, word: u32, random: &mut Rng) -> Option<Insn> {
    let flipped = word ^ 1 << random.choice([23, 26, 30, 31])?;
    let (Insn::Access { op: new, .. } | Insn::Literal { op: new, .. }) = Insn::decode(flipped, Addr(0)) else {
        return None;
    };
    let (Insn::Access { op, .. } | Insn::Literal { op, .. }) = &mut insn else { return None };
    *op = new;
    Some(insn)
}

pub fn hash(value: impl Hash) -> u64 {
    foldhash::quality::FixedState::default().hash_one(value)
}

/// Registers, with `sp` last. Addresses are computed, and any other result is a hash of its inputs.
#[derive(Clone, Copy)]
struct Machine([u64; 32]);

impl Machine {
    /// Runs a word, and returns a hash of what can be seen of it, or 0 if it only builds an address.
    fn step(&mut self, pair: &Pair<'_>, word: u32, pc: Addr) -> u64 {
        let (insn, effects) = (Insn::decode(word, pc), Effects::of(word));
        let access = |op: MemOp, rt: Reg, addr: u64| match pair.got_slot(addr).filter(|_| op == MemOp::LOAD_X) {
            Some(target) => (target, 0),
            None => {
                let data = if op.is_load() || op.is_vector() { 0 } else { self.0[rt.index()] };
                (hash((op, addr)), hash((op, rt, addr, data)))
            }
        };
        let (result, seen) = match insn {
            Insn::Nop => (0, 0),
            Insn::Adrp { page: Addr(addr), .. } | Insn::Adr { target: Addr(addr), .. } => (addr, 0),
            Insn::Add { rn, imm, .. } => (self.0[rn.index()].wrapping_add_signed(imm), 0),
            Insn::Move { rm, .. } => (if rm == Reg::SP_OR_ZR { 0 } else { self.0[rm.index()] }, 0),
            Insn::Access { op, rt, rn, offset } => access(op, rt, self.0[rn.index()].wrapping_add_signed(offset)),
            Insn::Literal { op, rt, target } => access(op, rt, target.0),
            Insn::Other => {
                [effects.reads.iter().fold(hash(word), |sum, reg| hash((sum, self.0[reg.index()]))); 2].into()
            }
        };
        effects.clobbers.iter().for_each(|reg| self.0[reg.index()] = result);
        seen
    }
}
