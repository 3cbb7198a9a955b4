//! Follows a code address that is stored: in a stack slot, in a structure on the stack, or in a global.

use super::trail::Hop;
use super::{DEPTH, Finding, Form, Holder, Source, Tracer};
use crate::addr::Addr;
use crate::arm64::convention::{ARGUMENTS, FIRST_SAVED_VARIABLE};
use crate::arm64::{Effects, Flow, Insn, Reg, RegSet, Transfer};
use crate::read::Pos;

/// Instructions searched for the uses of a stack slot.
const SLOT_WINDOW: usize = 48;
/// Instructions searched back from a store.
const BASE_WINDOW: usize = 12;
/// How far into a structure a field may be.
const STRUCTURE_SIZE: i64 = 64;

impl Tracer<'_> {
    /// Goes on from where `word` stores the holder's register.
    pub(super) fn follow_store(&mut self, holder: Holder, word: u32) {
        let Some(store) = Transfer::decode(word).filter(|transfer| !transfer.is_load) else { return };
        let Some((_, offset)) = store.fields().find(|field| field.0 == holder.reg) else { return };
        if store.is_in_frame() {
            // A pointer that a loop advances is stored again on every round.
            if self.seen.insert(!((holder.pos as u64) << 8 | u64::from(holder.reg.0))) {
                self.follow_slot(holder, store.base, offset);
            }
        } else if (holder.form, holder.source) == (Form::Exact, Source::Instruction)
            && let Some(base) = self.address_before(holder.pos, store.base)
        {
            self.findings.push(Finding::Assigned { place: base.offset(offset), addr: holder.addr });
        }
    }

    /// Goes on from a register that points `distance` bytes before where the address is stored.
    pub(super) fn follow_structure(&mut self, holder: Holder, distance: i64, word: u32) {
        match (Insn::decode(word, Addr(0)), Transfer::decode(word)) {
            (Insn::Move { rd, .. }, _) => self.continue_after(Holder { reg: rd, ..holder }),
            (_, Some(load)) if load.is_load => {
                let field = load.at(distance).map(|reg| Holder { reg, form: Form::Exact, depth: 0, ..holder });
                field.into_iter().for_each(|field| self.continue_after(field));
            }
            _ => self.follow_store(holder, word),
        }
    }

    /// Looks along one path for the loads of a stack slot, where unoptimised code keeps every
    /// variable, and for the address of a structure around it.
    fn follow_slot(&mut self, mut holder: Holder, base: Reg, slot: i64) {
        let (mut next, mut source) = (Some(holder.pos + 1), holder.source.min(Source::Memory));
        let mut rewritten = RegSet::NONE;
        let code = self.code;
        for pos in self.just_before(holder.pos).take_while(|&pos| Flow::of(code.word(pos)) == Flow::Next) {
            let (word, written) = (self.code.word(pos), Effects::of(self.code.word(pos)).clobbers);
            if source == Source::Memory && !rewritten.intersects(written) {
                self.note_structure(holder, Insn::decode(word, Addr(0)), base, slot);
            }
            rewritten |= written;
        }
        for _ in 0..SLOT_WINDOW {
            let Some(pos) = next.filter(|&pos| !self.code.is_bound(pos)) else { return };
            let word = self.code.word(pos);
            match Insn::decode(word, Addr(0)) {
                Insn::Add { rd, .. } if rd == base => return,
                add @ Insn::Add { .. } if source == Source::Memory => {
                    self.note_structure(Holder { pos, ..holder }, add, base, slot)
                }
                _ if Effects::memory_base(word) != Some(base) => {}
                insn => match (Transfer::decode(word), insn) {
                    (Some(transfer), _) => match transfer.at(slot) {
                        Some(reg) if transfer.is_load => self.continue_after(Holder { pos, reg, source, ..holder }),
                        Some(_) => return,
                        None => {}
                    },
                    (_, Insn::Access { op, offset, .. })
                        if offset >= slot + 8 || offset + (1 << op.scale()) <= slot => {}
                    _ => return,
                },
            }
            next = match Flow::of(word) {
                Flow::Jump(distance) => self.code.target(pos, distance).inspect(|&target| {
                    holder.trail = self.trails.extend(holder.trail, Hop::branch(pos, target, holder.call));
                }),
                Flow::Call(_) | Flow::CallTo(_) if !self.is_unoptimised(pos) => None,
                Flow::Call(_) | Flow::CallTo(_) => {
                    // The callee may have been given the slot to overwrite.
                    source = Source::Variable;
                    Some(pos + 1)
                }
                flow => flow.falls_through().then_some(pos + 1),
            };
        }
    }

    /// Goes on after the holder's place with the argument that `add` builds, if it points just before the slot.
    fn note_structure(&mut self, holder: Holder, add: Insn, base: Reg, slot: i64) {
        if let Insn::Add { rd: reg, rn, imm } = add
            && ARGUMENTS.contains(reg)
            && (rn, holder.form) == (base, Form::Exact)
            && (0..STRUCTURE_SIZE).contains(&(slot - imm))
        {
            let form = Form::Behind((slot - imm) as u8);
            self.continue_after(Holder { reg, form, depth: DEPTH - 1, source: Source::Variable, ..holder });
        }
    }

    /// Whether the function around `pos` saves no `x19`. Optimised code does, if a value outlives a
    /// call, and it also uses one slot for several variables.
    fn is_unoptimised(&self, pos: Pos) -> bool {
        const PROLOGUE: usize = 12;
        !self
            .code
            .function_around(pos)
            .take(PROLOGUE)
            .any(|pos| Effects::of(self.code.word(pos)).reads.contains(FIRST_SAVED_VARIABLE))
    }

    /// A few positions before `pos` in its function, nearest first.
    fn just_before(&self, pos: Pos) -> impl Iterator<Item = Pos> + use<> {
        (self.code.function_around(pos).start..pos).rev().take(BASE_WINDOW)
    }

    /// The address that the instructions just before `pos` seem to build in `reg`.
    fn address_before(&self, pos: Pos, mut reg: Reg) -> Option<Addr> {
        let mut offset = 0;
        for pos in self.just_before(pos) {
            let word = self.code.word(pos);
            match Insn::decode(word, self.code.addr_of(pos)) {
                _ if !Effects::of(word).clobbers.contains(reg) => {}
                Insn::Adrp { page: addr, .. } | Insn::Adr { target: addr, .. } => return Some(addr.offset(offset)),
                Insn::Add { rn, imm, .. } => (reg, offset) = (rn, offset + imm),
                _ => break,
            }
        }
        None
    }
}
