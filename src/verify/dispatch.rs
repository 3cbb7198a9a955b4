//! Indirect branches: which may land anywhere in their function, and what pages they carry.

use std::ops::Range;

use foldhash::HashMap;

use super::code::{Code, Pos, Side};
use super::program::Program;
use super::scan::users;
use super::solver::{Analysis, Answer, Needs, Solver};
use super::trace::{Spot, Stop, Tracer};
use crate::addr::Addr;
use crate::arm64::convention::CALLEE_SAVED;
use crate::arm64::{Computed as Arithmetic, Effects, Family, Flow, Insn, Reg, RegSet, loads_table_word};

/// The computed branches of one function.
struct Computed {
    /// Their positions, ascending.
    sites: Vec<Pos>,
    /// A branch, if there is one, whose target is not an address plus a loaded distance, and so comes from
    /// no jump table.
    arithmetic: Option<Pos>,
}

pub struct Dispatch<'a> {
    program: &'a Program<'a>,
    origins: Solver<Origins<'a>>,
    /// The computed branches of each function asked about so far, by the function's start.
    computed: HashMap<Pos, Computed>,
    /// For a version, a function and a register: the pages that the register may hold at the function's
    /// computed branches, and one branch that a page reaches.
    pages: HashMap<(Side, Pos, Reg), (Pages, Pos)>,
    /// The function last asked about, and its first computed branch.
    last: (Range<Pos>, Option<Pos>),
}

impl<'a> Dispatch<'a> {
    pub fn new(program: &'a Program<'a>) -> Self {
        let origins = Solver::new(Origins { program, tracer: Tracer::new(program) });
        Self { program, origins, computed: HashMap::default(), pages: HashMap::default(), last: (0..0, None) }
    }

    /// A computed branch in the function that holds `pos`.
    #[inline]
    pub fn first_computed_branch(&mut self, pos: Pos) -> Option<Pos> {
        if !self.last.0.contains(&pos) {
            let function = self.program.code.function(pos);
            self.last = (function.clone(), self.computed_branches(&function).first().copied());
        }
        self.last.1
    }

    /// The branches that may land on any instruction of `function`, ascending.
    pub fn computed_branches(&mut self, function: &Range<Pos>) -> &[Pos] {
        let branches = self.program.indirect_branches_in(function);
        if branches.is_empty() {
            return &[];
        }
        let classify = || {
            let has_stored_label = self.program.have_stored_label.contains(&function.start)
                || counts_from_table(self.program.code, function);
            let mut computed = Computed { sites: Vec::new(), arithmetic: None };
            for &site in branches {
                let Flow::JumpTo(reg) = self.program.code.flow(site) else { continue };
                let origin = self.origins.ask((Spot::before(Side::Before, site, reg), Goal::Target));
                computed.sites.extend((origin.computed || has_stored_label).then_some(site));
                computed.arithmetic = computed.arithmetic.or((origin.computed && !origin.loaded).then_some(site));
            }
            computed
        };
        &self.computed.entry(function.start).or_insert_with(classify).sites
    }

    /// Finds a computed branch that may reach an instruction which adds a page offset to `reg`, while `reg`
    /// holds something other than `page`. `function` must have a computed branch.
    pub fn brings_other_than(&mut self, page: Addr, side: Side, function: &Range<Pos>, reg: Reg) -> Option<Pos> {
        let computed = &self.computed[&function.start];
        if computed.arithmetic.is_some() {
            return computed.arithmetic;
        }
        let (pages, site) = *self.pages.entry((side, function.start, reg)).or_insert_with(|| {
            let mut gather = |goal| {
                let (mut all, mut witness) = (Origin::default(), computed.sites[0]);
                for &site in &computed.sites {
                    let origin = self.origins.ask((Spot::before(side, site, reg), goal));
                    witness = if origin.pages == Pages::None { witness } else { site };
                    all = all.join(origin);
                }
                (all, witness)
            };
            // Following pages through memory is slow, so it is done only in the few functions that store one.
            let (all, witness) = match gather(Goal::Pages) {
                (all, _) if all.loaded && stores_a_page(self.program.code, side, function) => {
                    gather(Goal::SpilledPages)
                }
                found => found,
            };
            (all.pages, witness)
        });
        (pages.join(Pages::One(page)) == Pages::Several).then_some(site)
    }
}

/// Whether the function adds a table's entry to the table's own address, and stores the sum.
fn counts_from_table(code: &Code<'_>, function: &Range<Pos>) -> bool {
    let mut found = false;
    code.for_each(function.clone(), loads_table_word, |load, word| {
        let (entry, table) = (Reg::rd(word), Reg::rn(word));
        found |= users(code, Side::Before, load, entry).any(|sum| {
            let word = code.word(Side::Before, sum);
            let target = Reg::rd(word);
            matches!(Arithmetic::decode(word), Arithmetic::Sum { rn, rm, .. } if [rn, rm].contains(&table))
                && users(code, Side::Before, sum, target)
                    .any(|user| stored_by(code.word(Side::Before, user)).contains(target))
        });
    });
    found
}

/// The registers that `word` may store.
fn stored_by(word: u32) -> RegSet {
    Effects::memory_base(word).map_or(RegSet::NONE, |base| Effects::of(word).reads - RegSet::of(base))
}

fn stores_a_page(code: &Code<'_>, side: Side, function: &Range<Pos>) -> bool {
    let mut stores = false;
    code.for_each(function.clone(), Family::ADR_OR_ADRP, |pos, _| {
        if let Insn::Adrp { rd, .. } = code.insn(side, pos) {
            stores |= users(code, side, pos, rd).any(|user| stored_by(code.word(side, user)).contains(rd));
        }
    });
    stores
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Pages {
    #[default]
    None,
    One(Addr),
    Several,
}

impl Pages {
    fn join(self, other: Self) -> Self {
        match (self, other) {
            (Self::None, pages) | (pages, Self::None) => pages,
            _ if self == other => self,
            _ => Self::Several,
        }
    }
}

/// Where a register's value may come from. An argument or the result of a call sets none of the fields.
#[derive(Clone, Copy, Default, PartialEq)]
struct Origin {
    pages: Pages,
    /// Whether the value may come from memory. For [`Goal::Target`], a value computed from a loaded one
    /// counts too.
    loaded: bool,
    /// Whether the value may come from arithmetic other than that which builds a known address.
    computed: bool,
}

impl Answer for Origin {
    fn join(self, other: Self) -> Self {
        let pages = self.pages.join(other.pages);
        Self { pages, loaded: self.loaded || other.loaded, computed: self.computed || other.computed }
    }

    fn is_final(&self) -> bool {
        self.pages == Pages::Several || self.loaded && self.computed
    }
}

/// What a search wants to know about a register.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Goal {
    /// How a branch's target is made: fills in `loaded` and `computed`.
    Target,
    /// Which bare pages a register may hold: fills in `pages` and `loaded`.
    Pages,
    /// As `Pages`, but any load may yield any page that was stored on the way to it.
    SpilledPages,
    /// Which bare pages were stored on the way. The spot's register is [`MEMORY`].
    Stores,
}

/// A pseudo-register that stands for memory. No instruction writes it, so a walk stops only at calls and joins.
const MEMORY: Reg = Reg::SP_OR_ZR;

#[derive(Clone, Copy)]
enum Derivation {
    Copy,
    /// A constant is added.
    Offset,
}

struct Origins<'a> {
    program: &'a Program<'a>,
    tracer: Tracer<'a>,
}

impl Analysis for Origins<'_> {
    type Question = (Spot, Goal);
    type Dependency = Derivation;
    type Answer = Origin;

    fn open(&mut self, (spot, goal): Self::Question, needs: &mut Needs<Self>) -> Origin {
        let copy = |spot| ((spot, goal), Derivation::Copy);
        let stop = self.tracer.walk(spot);
        if goal == Goal::Stores {
            for pos in stop.pos().unwrap_or(spot.pos)..spot.pos {
                let stored = stored_by(self.program.code.word(spot.side, pos)).iter();
                needs.extend(stored.map(|reg| ((Spot::before(spot.side, pos, reg), Goal::Pages), Derivation::Copy)));
            }
        }
        match stop {
            Stop::Write(pos) => return self.written(spot.side, pos, goal, needs),
            Stop::Call(pos) if CALLEE_SAVED.contains(spot.reg) || goal == Goal::Stores => {
                needs.push(copy(Spot::before(spot.side, pos, spot.reg)));
            }
            Stop::Join => needs.extend(self.tracer.ways_in(spot).map(copy)),
            Stop::Shared(earlier) => needs.push(copy(earlier)),
            Stop::Call(_) | Stop::DeadEnd(_) => {}
        }
        Origin::default()
    }

    fn carry(&mut self, derivation: Derivation, origin: Origin, _: &mut Needs<Self>) -> Origin {
        match derivation {
            Derivation::Copy => origin,
            Derivation::Offset => Origin { computed: origin.computed || origin.loaded, ..origin },
        }
    }
}

impl Origins<'_> {
    fn written(&self, side: Side, pos: Pos, goal: Goal, needs: &mut Needs<Self>) -> Origin {
        let (word, nothing) = (self.program.code.word(side, pos), Origin::default());
        let effects = Effects::of(word);
        let mut follow = |regs: RegSet, derivation| {
            needs.extend(regs.iter().map(|reg| ((Spot::before(side, pos, reg), goal), derivation)))
        };
        let is_csel = matches!(Arithmetic::decode(word), Arithmetic::Select { .. });
        match (self.program.code.insn(side, pos), goal) {
            (Insn::Adrp { page, .. }, Goal::Pages | Goal::SpilledPages) => {
                return Origin { pages: Pages::One(page), ..nothing };
            }
            (Insn::Adrp { .. } | Insn::Adr { .. }, _) => {}
            (Insn::Move { .. }, _) => follow(effects.reads, Derivation::Copy),
            _ if is_csel => follow(effects.reads, Derivation::Copy),
            _ if Effects::memory_base(word).is_some() || Insn::is_literal(word) => {
                let earlier_stores = ((Spot::before(side, pos, MEMORY), Goal::Stores), Derivation::Copy);
                needs.extend((goal == Goal::SpilledPages).then_some(earlier_stores));
                return Origin { loaded: true, ..nothing };
            }
            (_, Goal::Pages | Goal::SpilledPages | Goal::Stores) => {}
            (Insn::Add { .. }, Goal::Target) => follow(effects.reads, Derivation::Offset),
            (_, Goal::Target) => {
                follow(if effects == Effects::UNKNOWN { RegSet::NONE } else { effects.reads }, Derivation::Copy);
                return Origin { computed: true, ..nothing };
            }
        }
        nothing
    }
}
