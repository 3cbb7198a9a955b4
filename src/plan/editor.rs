//! The rewrites themselves. Each either keeps the function's meaning or changes nothing.
//!
//! All but two are one idea: an instruction that builds a known address can go if each reader of
//! that address can be *restated* without it.
//!
//! ```text
//! adrp x8, s@PAGE          nop                 adrp x8, s@PAGE          nop
//! add  x0, x8, s@PAGEOFF   adr x0, s           ldr  x0, [x8, s@PAGEOFF] ldr x0, s
//!
//! add  x8, x8, s@PAGEOFF   nop                 adrp x1, t@PAGE          nop
//! str  x0, [x8]            str x0, [x8, #off]  add  x1, x1, t@PAGEOFF   add x1, x0, #(t - s)
//! ```
//!
//! The new instruction takes the reader's place, never the `adrp`'s, where its destination may
//! still hold a live value.

use crate::addr::Addr;
use crate::arm64::{Effects, Insn, MemOp, NOP, Reg, opcode};
use crate::facts::{Body, Facts, Known, Liveness, Protected, Question, Reason, StrayPages, Values};
use crate::read::Pos;

/// What a restated instruction may count from.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    /// Its own address.
    Pc,
    /// Also a register that holds the target's page.
    Page,
    /// Also a register that holds any address near the target.
    Neighbour,
}

/// An instruction that puts a known address in a register.
#[derive(Clone, Copy)]
pub struct Definition {
    pub pos: Pos,
    pub reg: Reg,
    pub value: Known,
    /// The one instruction that reads it, according to a hint.
    pub only_user: Option<Addr>,
}

impl Definition {
    /// Whether a failure to remove it for this reason would recur after any other edit.
    pub fn is_needed_for_good(&self, reason: Reason) -> bool {
        matches!(reason, Reason::ReadLater | Reason::Entered | Reason::SearchLimit)
            || reason.is_doubt() && self.only_user.is_none()
    }
}

/// A rewrite that was made.
pub struct Done {
    /// Whether a hint had to vouch that a register is dead.
    pub vouched: bool,
    /// The widest means that it needed.
    pub origin: Origin,
    /// The readers that changed, with the address that each builds or accesses.
    pub users: Vec<(Pos, Addr)>,
}

pub struct Editor<'a> {
    pub facts: &'a Facts<'a>,
    pub body: Body<'a>,
    /// The protected ranges that overlap the function.
    protected: &'a [Protected],
    liveness: &'a mut Liveness,
    strays: StrayPages,
    is_code: bool,
}

impl<'a> Editor<'a> {
    pub fn new(facts: &'a Facts<'a>, function: usize, liveness: &'a mut Liveness) -> Self {
        let body = facts.body(function);
        let (start, last) = (body.addr(body.range.start), body.addr(body.range.end - 1));
        let rest = &facts.protected[facts.protected.partition_point(|protected| protected.range.end <= start)..];
        let protected = &rest[..rest.iter().take_while(|protected| protected.range.start <= last).count()];
        Self { facts, body, protected, liveness, strays: StrayPages::default(), is_code: facts.is_code(function) }
    }

    /// Drops the answers that edits may have made too cautious.
    pub fn refresh(&mut self) {
        self.strays.forget();
        self.liveness.forget();
    }

    pub fn values(&self) -> Values<'_> {
        Values::new(self.facts, &self.body)
    }

    pub fn may_change(&self, pos: Pos) -> Result<(), Reason> {
        let addr = self.body.addr(pos);
        match self.protected.get(self.protected.partition_point(|protected| protected.range.end <= addr)) {
            Some(protected) if protected.range.start <= addr => Err(protected.reason),
            _ => Ok(()),
        }
    }

    /// Removes an `adrp` whose register already holds its page.
    pub fn remove_repeat(&mut self, def: Definition) -> Result<Done, Reason> {
        self.admit(def.pos)?;
        // `shrink` moves code apart, so two addresses in a page of code may not stay in one.
        let is_data = self.facts.geometry.keeps_page(def.value.addr);
        if !is_data || self.values().before(def.reg, def.pos)? != def.value {
            return Err(Reason::Entered);
        }
        self.body.set(def.pos, NOP);
        self.liveness.forget();
        Ok(Done { vouched: false, origin: Origin::Page, users: Vec::new() })
    }

    /// A quick test before [`Editor::remove`]: whether one of its readers could do without `def`.
    pub fn may_lean(&mut self, def: Definition, user: Pos, target: Addr, origin: Origin) -> bool {
        let word = self.body.word(def.pos);
        self.body.set(def.pos, NOP);
        let restated = self.restate(user, self.body.word(user), target, origin);
        self.body.set(def.pos, word);
        restated.is_some()
    }

    /// Removes a definition by restating each of its readers.
    pub fn remove(&mut self, def: Definition, origin: Origin) -> Result<Done, Reason> {
        let mut done = self.users_of(def, origin)?;
        let before: Vec<_> = done.users.iter().map(|&(pos, _)| (pos, self.body.word(pos))).collect();
        let removed = self.body.word(def.pos);
        // Other registers are now judged on the code as it will be, with the definition gone.
        self.body.set(def.pos, NOP);
        for &(pos, word) in &before {
            if let Some(result) = Effects::of(word).writes.iter().next() {
                // Any constant stands for a result that is not yet known.
                self.body.set(pos, opcode::movz(result));
            }
        }
        for (&(pos, word), &(_, target)) in before.iter().zip(&done.users) {
            let Some((restated, needed)) = self.restate(pos, word, target, origin) else {
                before.iter().chain([&(def.pos, removed)]).for_each(|&(pos, word)| self.body.set(pos, word));
                return Err(self.why_not_pc_relative(pos, target));
            };
            self.body.set(pos, restated);
            done.origin = done.origin.max(needed);
        }
        self.liveness.forget();
        Ok(done)
    }

    /// Builds a far target directly, in place of loading it from its constant GOT slot.
    ///
    /// ```text
    /// adrp x8, s@GOTPAGE           adrp x8, s@PAGE
    /// ldr  x0, [x8, s@GOTPAGEOFF]  add  x0, x8, s@PAGEOFF
    /// ```
    pub fn bypass_slot(&mut self, def: Definition) -> Result<Done, Reason> {
        let done = self.users_of(def, Origin::Page)?;
        let [(load, slot)] = done.users[..] else { return Err(Reason::ReadLater) };
        let (Insn::Access { op: MemOp::LOAD_X, rt, .. }, Some(target)) =
            (self.body.insn(load), self.facts.slots.target(slot))
        else {
            return Err(Reason::OutOfReach);
        };
        let page = Insn::Adrp { rd: def.reg, page: target.page() }.encode(self.body.addr(def.pos));
        let add = Insn::Add { rd: rt, rn: def.reg, imm: target - target.page() }.encode(self.body.addr(load));
        // The load still needs its page, so no other way may lead to it with the old one.
        let is_sole_way = self.facts.is_straight_run(&self.body, def.pos, load);
        let is_data = self.facts.geometry.keeps_page(target.page()) && !self.facts.geometry.moves();
        let (Some(page), Some(add), true) = (page, add, is_sole_way && is_data && rt != Reg::SP_OR_ZR) else {
            return Err(Reason::OutOfReach);
        };
        self.body.set(def.pos, page);
        self.body.set(load, add);
        self.refresh();
        Ok(done)
    }

    fn admit(&self, pos: Pos) -> Result<(), Reason> {
        self.may_change(pos)?;
        if !self.is_code {
            return Err(Reason::MayBeData);
        }
        if self.facts.is_reachable(&self.body, pos) { Ok(()) } else { Err(Reason::Unreachable) }
    }

    /// Every reader of a definition, provided that each adds an offset to it and to nothing else.
    fn users_of(&mut self, def: Definition, origin: Origin) -> Result<Done, Reason> {
        self.admit(def.pos)?;
        let (mut users, mut doubt) = (Vec::new(), None);
        // A hint is consulted only when the proof fails, so that the report says which it was.
        for vouched in [false, true] {
            let mut liveness = std::mem::take(self.liveness);
            users.clear();
            let mut note_user = |pos| {
                let offset =
                    self.body.insn(pos).offset_from(def.reg).filter(|_| pos != def.pos).ok_or(Reason::ReadLater)?;
                let Known { addr: target, is_biased: false, .. } = def.value.plus(offset, &self.facts.geometry) else {
                    return Err(Reason::ReadLater);
                };
                if origin == Origin::Pc && self.restate(pos, self.body.word(pos), target, origin).is_none() {
                    return Err(self.why_not_pc_relative(pos, target));
                }
                users.push((pos, target));
                Ok(())
            };
            let question = Question { reg: def.reg, is_page: def.value.is_page, vouched };
            let answer = liveness.ask(self.facts, &self.body, def.pos, question, &mut note_user);
            *self.liveness = liveness;
            match answer {
                Ok(answer) => {
                    doubt = answer;
                    break;
                }
                Err(reason) if vouched || def.only_user.is_none() || !reason.is_doubt() => return Err(reason),
                Err(_) => {}
            }
        }
        users.sort_unstable();
        users.dedup();
        if let Some(reason) = doubt
            && !matches!(users[..], [(only, _)] if Some(self.body.addr(only)) == def.only_user)
        {
            return Err(reason);
        }
        for &(pos, _) in &users {
            self.may_change(pos)?;
            if self.values().base(def.reg, pos, &self.strays)? != def.value {
                return Err(Reason::Entered);
            }
        }
        Ok(Done { vouched: doubt.is_some(), origin: Origin::Pc, users })
    }

    /// Another word for `pos` that does what `word` did with `target`, by the narrowest means.
    fn restate(&self, pos: Pos, word: u32, target: Addr, origin: Origin) -> Option<(u32, Origin)> {
        let pc = self.body.addr(pos);
        let user = Insn::decode(word, pc);
        let bypass = match user {
            Insn::Access { op: MemOp::LOAD_X, rt, rn, .. } if rt != Reg::SP_OR_ZR => {
                self.facts.slots.target(target).map(|target| (Insn::Add { rd: rt, rn, imm: 0 }, target))
            }
            _ => None,
        };
        let mut forms = bypass.into_iter().chain([(user, target)]);
        let from_pc = forms.clone().find_map(|(form, target)| match form {
            Insn::Add { rd, .. } if rd != Reg::SP_OR_ZR => Insn::Adr { rd, target }.encode(pc),
            Insn::Access { op, rt, .. } => {
                let reaches = |_: &u32| self.facts.geometry.literal_reaches.is_none_or(|reaches| reaches(pc, target));
                Insn::Literal { op, rt, target }.encode(pc).filter(reaches)
            }
            _ => None,
        });
        match from_pc {
            Some(word) => Some((word, Origin::Pc)),
            None if origin == Origin::Pc => None,
            None => forms.find_map(|(form, target)| self.restate_from_register(pos, form, target, origin)),
        }
    }

    fn restate_from_register(&self, pos: Pos, form: Insn, target: Addr, origin: Origin) -> Option<(u32, Origin)> {
        let encode = |(rn, base): (Reg, Known)| {
            let is_own_page = base.is_page && base.addr == target.page();
            let (geometry, needed) = (&self.facts.geometry, if is_own_page { Origin::Page } else { Origin::Neighbour });
            let stays_near = match is_own_page {
                true => geometry.keeps_page(target),
                false if base.is_page => geometry.keeps_page(base.addr) && geometry.keeps_distance(base.addr, target),
                false => !base.is_biased && geometry.keeps_distance(base.addr, target),
            };
            let insn = match form {
                Insn::Add { rd, .. } if rd != Reg::SP_OR_ZR => Insn::Add { rd, rn, imm: target - base.addr },
                Insn::Access { op, rt, .. } => Insn::Access { op, rt, rn, offset: target - base.addr },
                _ => return None,
            };
            let word = insn.encode(self.body.addr(pos))?;
            // An unchanged word would still be taken for a page offset, and be given that of its new page.
            let looks_relocated = insn == form && !geometry.keeps_page(target);
            (needed <= origin && stays_near && !looks_relocated).then_some((needed, word, rn, base))
        };
        let mut options: Vec<_> = self.values().likely_near(pos, target).filter_map(encode).collect();
        options.sort_by_key(|option| option.0);
        let proved = options.into_iter().find(|&(_, _, reg, base)| self.values().before(reg, pos) == Ok(base));
        proved.map(|(needed, word, ..)| (word, needed))
    }

    fn why_not_pc_relative(&self, pos: Pos, target: Addr) -> Reason {
        let in_reach = Insn::Adr { rd: Reg(0), target }.encode(self.body.addr(pos)).is_some();
        if in_reach { Reason::NoShorterForm } else { Reason::OutOfReach }
    }
}
