//! The rewrites themselves. Each either keeps the function's meaning or changes nothing.
//!
//! All but two of them apply one idea. An instruction that builds a known address can be removed if each
//! reader of that address can be *restated*: replaced by an instruction that does the same without it.
//!
//! ```text
//! Before                        After
//! adrp x8, s@PAGE               nop                        ; s is within 1 MiB
//! add  x0, x8, s@PAGEOFF        adr  x0, s
//!
//! adrp x8, s@PAGE               nop                        ; s is within 1 MiB
//! ldr  x0, [x8, s@PAGEOFF]      ldr  x0, s
//!
//! adrp x8, s@PAGE               adrp x8, s@PAGE            ; s is further away
//! add  x8, x8, s@PAGEOFF        nop
//! str  x0, [x8]                 str  x0, [x8, s@PAGEOFF]
//!
//! adrp x8, s@GOTPAGE            nop                        ; the slot is constant
//! ldr  x0, [x8, s@GOTPAGEOFF]   adr  x0, s
//!
//! adrp x1, t@PAGE               nop                        ; x0 already holds s, which is near t
//! add  x1, x1, t@PAGEOFF        add  x1, x0, #(t - s)
//! ```
//!
//! The new instruction always takes the reader's place. At the `adrp`'s place, its destination register may
//! still hold a live value. The two other rewrites are [`Editor::remove_repeat`] and
//! [`Editor::bypass_slot`].

use std::cell::RefCell;

use smallvec::SmallVec;

use crate::addr::Addr;
use crate::arm64::{Effects, Insn, MemOp, NOP, Reg, opcode};
use crate::facts::{Body, CarriedPages, Facts, Known, Liveness, Protected, Question, Reason, Values};
use crate::read::Pos;

/// The base from which a restated instruction may compute its address. Each allows the ones before it too.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Base {
    /// The instruction's own address.
    Pc,
    /// A register that holds the target's page.
    Page,
    /// A register that holds any address near the target.
    Neighbour,
}

/// An instruction that puts a known address in a register.
#[derive(Clone, Copy)]
pub struct Definition {
    pub pos: Pos,
    pub reg: Reg,
    pub value: Known,
    /// The only instruction that reads the address, according to a hint.
    pub only_user: Option<Addr>,
}

impl Definition {
    /// Whether `reason`, for which the definition could not be removed, will still hold after any other edit.
    pub fn is_needed_for_good(&self, reason: Reason) -> bool {
        matches!(reason, Reason::ReadLater | Reason::Entered | Reason::SearchLimit)
            || reason.is_doubt() && self.only_user.is_none()
    }
}

/// A rewrite that was made.
pub struct Rewritten {
    /// Whether a hint had to vouch that a register is dead.
    pub vouched: bool,
    /// The most permissive base that any restated reader needed.
    pub base: Base,
    /// The readers that changed, with the address that each builds or accesses.
    pub users: SmallVec<[(Pos, Addr); 2]>,
}

/// The replacement for a reader, and the base that it computes its address from.
struct Restated {
    word: u32,
    base: Base,
}

/// Edits one function.
pub struct Editor<'a> {
    pub facts: &'a Facts<'a>,
    pub body: Body<'a>,
    /// The protected ranges that overlap the function.
    protected: &'a [Protected],
    liveness: &'a RefCell<Liveness>,
    carried_pages: CarriedPages,
    is_code: bool,
}

impl<'a> Editor<'a> {
    pub fn new(facts: &'a Facts<'a>, function: usize, liveness: &'a RefCell<Liveness>) -> Self {
        let body = facts.body(function);
        liveness.borrow_mut().start_function(&body);
        let (start, last) = (body.addr(body.range.start), body.addr(body.range.end - 1));
        let rest = &facts.protected[facts.protected.partition_point(|protected| protected.range.end <= start)..];
        let protected = &rest[..rest.iter().take_while(|protected| protected.range.start <= last).count()];
        Self {
            facts,
            body,
            protected,
            liveness,
            carried_pages: CarriedPages::default(),
            is_code: facts.is_code(function),
        }
    }

    /// Drops the cached answers that edits may have made too cautious.
    pub fn refresh(&mut self) {
        self.carried_pages.forget();
        self.liveness.borrow_mut().forget();
    }

    pub fn values(&self) -> Values<'_> {
        Values::new(self.facts, &self.body)
    }

    /// Fails, with the reason, if `pos` is in a protected range.
    pub fn may_change(&self, pos: Pos) -> Result<(), Reason> {
        let addr = self.body.addr(pos);
        match self.protected.get(self.protected.partition_point(|protected| protected.range.end <= addr)) {
            Some(protected) if protected.range.start <= addr => Err(protected.reason),
            _ => Ok(()),
        }
    }

    /// Removes an `adrp` whose register already holds its page.
    ///
    /// ```text
    /// Before                        After
    /// adrp x8, s@PAGE               adrp x8, s@PAGE
    /// ldr  x0, [x8, s@PAGEOFF]      ldr  x0, [x8, s@PAGEOFF]
    /// adrp x8, t@PAGE               nop                        ; t is on the same page as s
    /// ldr  x1, [x8, t@PAGEOFF]      ldr  x1, [x8, t@PAGEOFF]
    /// ```
    pub fn remove_repeat(&mut self, def: Definition) -> Result<Rewritten, Reason> {
        self.check_editable(def.pos)?;
        // `shrink` moves functions apart, so two addresses that share a page of code may not do so afterwards.
        let is_data = self.facts.geometry.keeps_page(def.value.addr);
        if !is_data || self.values().before(def.reg, def.pos)? != def.value {
            return Err(Reason::Entered);
        }
        self.body.set(def.pos, NOP);
        self.liveness.borrow_mut().forget();
        Ok(Rewritten { vouched: false, base: Base::Page, users: SmallVec::new() })
    }

    /// A quick test before [`Editor::remove`]: whether `user` could be restated if `def` were gone.
    pub fn may_restate_without(&mut self, def: Definition, user: Pos, target: Addr, allowed: Base) -> bool {
        let word = self.body.word(def.pos);
        self.body.set(def.pos, NOP);
        let restated = self.restate(user, self.body.word(user), target, allowed);
        self.body.set(def.pos, word);
        restated.is_some()
    }

    /// Removes a definition by restating each of its readers.
    pub fn remove(&mut self, def: Definition, allowed: Base) -> Result<Rewritten, Reason> {
        let mut done = self.users_of(def, allowed)?;
        let before: SmallVec<[_; 2]> = done.users.iter().map(|&(pos, _)| (pos, self.body.word(pos))).collect();
        let removed = self.body.word(def.pos);
        // Remove the definition first, so that other registers are judged on the code as it will be.
        self.body.set(def.pos, NOP);
        for &(pos, word) in &before {
            if let Some(result) = Effects::of(word).writes.iter().next() {
                // Until a reader is restated, a `movz` stands in for it, so that its result counts as unknown.
                self.body.set(pos, opcode::movz(result));
            }
        }
        for (&(pos, word), &(_, target)) in before.iter().zip(&done.users) {
            let Some(Restated { word: restated, base: needed }) = self.restate(pos, word, target, allowed) else {
                before.iter().chain([&(def.pos, removed)]).for_each(|&(pos, word)| self.body.set(pos, word));
                return Err(self.why_not_pc_relative(pos, target));
            };
            self.body.set(pos, restated);
            done.base = done.base.max(needed);
        }
        // Restating from the pc adds no reader. A register base adds one, and a hint proves nothing.
        match done.base == Base::Pc && !done.vouched {
            true => self.liveness.borrow_mut().note_removal(def.reg, def.value.is_page),
            false => self.liveness.borrow_mut().forget(),
        }
        Ok(done)
    }

    /// Builds a far target directly, in place of loading it from its constant GOT slot.
    ///
    /// ```text
    /// Before                        After
    /// adrp x8, s@GOTPAGE            adrp x8, s@PAGE
    /// ldr  x0, [x8, s@GOTPAGEOFF]   add  x0, x8, s@PAGEOFF
    /// ```
    pub fn bypass_slot(&mut self, def: Definition) -> Result<Rewritten, Reason> {
        let done = self.users_of(def, Base::Page)?;
        let [(load, slot)] = done.users[..] else { return Err(Reason::ReadLater) };
        let (Insn::Access { op: MemOp::LOAD_X, rt, .. }, Some(target)) =
            (self.body.insn(load), self.facts.slots.target(slot))
        else {
            return Err(Reason::OutOfReach);
        };
        let page = Insn::Adrp { rd: def.reg, page: target.page() }.encode(self.body.addr(def.pos));
        let add = Insn::Add { rd: rt, rn: def.reg, imm: target - target.page() }.encode(self.body.addr(load));
        // The new `add` needs the new page, so no other path may reach it with the slot's page.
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

    /// Fails, with the reason, unless `pos` is reachable code that may change.
    fn check_editable(&self, pos: Pos) -> Result<(), Reason> {
        self.may_change(pos)?;
        if !self.is_code {
            return Err(Reason::MayBeData);
        }
        if self.facts.is_reachable(&self.body, pos) { Ok(()) } else { Err(Reason::Unreachable) }
    }

    /// Finds every reader of a definition. It fails unless each reader only adds an offset to the register,
    /// and sees this definition on every path.
    fn users_of(&mut self, def: Definition, allowed: Base) -> Result<Rewritten, Reason> {
        self.check_editable(def.pos)?;
        let (mut users, mut doubt) = (SmallVec::new(), None);
        // A hint is consulted only after the proof fails, so that the report can say which rewrites rest on one.
        for vouched in [false, true] {
            let mut liveness = self.liveness.borrow_mut();
            users.clear();
            let mut note_user = |pos| {
                let offset =
                    self.body.insn(pos).offset_from(def.reg).filter(|_| pos != def.pos).ok_or(Reason::ReadLater)?;
                let Known { addr: target, is_biased: false, .. } = def.value.plus(offset, &self.facts.geometry) else {
                    return Err(Reason::ReadLater);
                };
                if allowed == Base::Pc && self.restate(pos, self.body.word(pos), target, allowed).is_none() {
                    return Err(self.why_not_pc_relative(pos, target));
                }
                users.push((pos, target));
                Ok(())
            };
            let question = Question { reg: def.reg, is_page: def.value.is_page, vouched };
            let answer = liveness.ask(self.facts, &self.body, def.pos, question, &mut note_user);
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
        // Compilers leave no dead `adrp`, so its only reader takes a page offset. One of several may instead lie in a
        // case of a switch, which brings it an ordinary pointer, and see the page only where that pointer is undefined.
        if users.len() > 1 && self.facts.has_computed_branch(self.body.range.start) {
            return Err(Reason::ComputedBranch);
        }
        for &(pos, _) in &users {
            self.may_change(pos)?;
            if self.values().base(def.reg, pos, &self.carried_pages)? != def.value {
                return Err(Reason::Entered);
            }
        }
        Ok(Rewritten { vouched: doubt.is_some(), base: Base::Pc, users })
    }

    /// A replacement for `word` at `pos` that builds or accesses `target` as `word` did. It uses the least
    /// permissive base that works.
    fn restate(&self, pos: Pos, word: u32, target: Addr, allowed: Base) -> Option<Restated> {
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
            Some(word) => Some(Restated { word, base: Base::Pc }),
            None if allowed == Base::Pc => None,
            None => forms.find_map(|(form, target)| self.restate_from_register(pos, form, target, allowed)),
        }
    }

    fn restate_from_register(&self, pos: Pos, form: Insn, target: Addr, allowed: Base) -> Option<Restated> {
        let encode = |(rn, base): (Reg, Known)| {
            let is_own_page = base.is_page && base.addr == target.page();
            let (geometry, needed) = (&self.facts.geometry, if is_own_page { Base::Page } else { Base::Neighbour });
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
            // `shrink` would take an unchanged word for a page offset, and give it the offset of the moved target.
            let looks_relocated = insn == form && !geometry.keeps_page(target);
            (needed <= allowed && stays_near && !looks_relocated).then_some((needed, word, rn, base))
        };
        let mut options: SmallVec<[_; 2]> =
            self.values().likely_near(pos, target).into_iter().filter_map(encode).collect();
        options.sort_by_key(|option| option.0);
        let proved = options.into_iter().find(|&(_, _, reg, base)| self.values().before(reg, pos) == Ok(base));
        proved.map(|(needed, word, ..)| Restated { word, base: needed })
    }

    fn why_not_pc_relative(&self, pos: Pos, target: Addr) -> Reason {
        let in_reach = Insn::Adr { rd: Reg(0), target }.encode(self.body.addr(pos)).is_some();
        if in_reach { Reason::NoShorterForm } else { Reason::OutOfReach }
    }
}
