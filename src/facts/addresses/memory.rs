//! Follows a code address that is stored: in a stack slot, in a structure on the stack, or in a global.

use super::path::Hop;
use super::{DEPTH, Finding, Form, Source, Tracer, Tracked};
use crate::addr::Addr;
use crate::arm64::convention::{ARGUMENTS, FIRST_SAVED_VARIABLE};
use crate::arm64::{Effects, Flow, Insn, Reg, RegSet, Transfer};
use crate::read::Pos;

/// How many instructions after a store are searched for the uses of its stack slot.
const SLOT_WINDOW: usize = 48;
/// How many instructions before a store are searched for the address of its base.
const BASE_WINDOW: usize = 12;
/// The greatest offset of a field in a structure that is followed.
const STRUCTURE_SIZE: i64 = 64;

impl Tracer<'_> {
    /// Follows the address into memory, if `word` stores the register that holds it.
    pub(super) fn follow_store(&mut self, tracked: Tracked, word: u32) {
        let Some(store) = Transfer::decode(word).filter(|transfer| !transfer.is_load) else { return };
        let Some((_, offset)) = store.fields().find(|field| field.0 == tracked.reg) else { return };
        if store.is_in_frame() {
            // A loop that advances a pointer stores it on every iteration, so follow each store only once.
            if self.seen.insert(!((tracked.pos as u64) << 8 | u64::from(tracked.reg.0))) {
                self.follow_slot(tracked, store.base, offset);
            }
        } else if (tracked.form, tracked.source) == (Form::Exact, Source::Instruction)
            && let Some(base) = self.address_before(tracked.pos, store.base)
        {
            self.findings.push(Finding::Assigned { place: base.offset(offset), addr: tracked.addr });
        }
    }

    /// Follows a use of a register that points at a structure. The address is stored `distance` bytes into it.
    pub(super) fn follow_structure(&mut self, tracked: Tracked, distance: i64, word: u32) {
        match (Insn::decode(word, Addr(0)), Transfer::decode(word)) {
            (Insn::Move { rd, .. }, _) => self.continue_after(Tracked { reg: rd, ..tracked }),
            (_, Some(load)) if load.is_load => {
                let field = load.at(distance).map(|reg| Tracked { reg, form: Form::Exact, depth: 0, ..tracked });
                field.into_iter().for_each(|field| self.continue_after(field));
            }
            _ => self.follow_store(tracked, word),
        }
    }

    /// Looks along one path for loads of a stack slot, since unoptimised code keeps every variable in one.
    /// It also looks for the address of a structure that contains the slot.
    fn follow_slot(&mut self, mut tracked: Tracked, base: Reg, slot: i64) {
        let (mut next, mut source) = (Some(tracked.pos + 1), tracked.source.min(Source::Memory));
        let mut rewritten = RegSet::NONE;
        let code = self.code;
        for pos in self.just_before(tracked.pos).take_while(|&pos| Flow::of(code.word(pos)) == Flow::Next) {
            let (word, written) = (self.code.word(pos), Effects::of(self.code.word(pos)).clobbers);
            if source == Source::Memory && !rewritten.intersects(written) {
                self.note_structure(tracked, Insn::decode(word, Addr(0)), base, slot);
            }
            rewritten |= written;
        }
        for _ in 0..SLOT_WINDOW {
            let Some(pos) = next.filter(|&pos| !self.code.is_bound(pos)) else { return };
            let word = self.code.word(pos);
            match Insn::decode(word, Addr(0)) {
                Insn::Add { rd, .. } if rd == base => return,
                add @ Insn::Add { .. } if source == Source::Memory => {
                    self.note_structure(Tracked { pos, ..tracked }, add, base, slot)
                }
                _ if Effects::memory_base(word) != Some(base) => {}
                insn => match (Transfer::decode(word), insn) {
                    (Some(transfer), _) => match transfer.at(slot) {
                        Some(reg) if transfer.is_load => self.continue_after(Tracked { pos, reg, source, ..tracked }),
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
                    tracked.path = self.paths.extend(tracked.path, Hop::branch(pos, target, tracked.call));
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

    /// Follows the argument that `add` builds, if that points at a structure which contains the slot.
    fn note_structure(&mut self, tracked: Tracked, add: Insn, base: Reg, slot: i64) {
        if let Insn::Add { rd: reg, rn, imm } = add
            && ARGUMENTS.contains(reg)
            && (rn, tracked.form) == (base, Form::Exact)
            && (0..STRUCTURE_SIZE).contains(&(slot - imm))
        {
            let form = Form::InStructure((slot - imm) as u8);
            self.continue_after(Tracked { reg, form, depth: DEPTH - 1, source: Source::Variable, ..tracked });
        }
    }

    /// Whether the function around `pos` seems unoptimised, because its prologue does not save `x19`.
    /// Optimised code keeps values in `x19` across calls. It also reuses stack slots, so a slot's content
    /// cannot be followed past a call there.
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
