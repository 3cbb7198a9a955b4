//! What the program does with the addresses of its own code.
//!
//! Data among the instructions, jump-table anchors and self-checksums all start the same way:
//! some instruction builds an address in a code section. This follows each such address forward,
//! into direct callees too, and reports where it ends up. It gathers evidence against rewriting;
//! nothing is proved by what it fails to find.

use super::body::Seen;
use super::imports::Imports;
use super::marks::Marks;
use crate::addr::Addr;
use crate::arm64::{Computed, Effects, Flow, Insn, Reg, RegSet, is_bystander};
use crate::read::{Code, Pos};

/// Instructions followed from one reference.
const LIMIT: usize = 2048;
/// How many calls deep an address is followed.
const DEPTH: u8 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Finding {
    /// A register holds this address.
    Taken(Addr),
    /// Exactly these bytes are accessed.
    Read { addr: Addr, size: u64 },
    /// Memory is accessed from here on, to an unknown extent.
    Scanned(Addr),
    /// The address, or one computed from it, is stored to memory.
    Stored(Addr),
    /// The `br` or `blr` at `at` goes to this address.
    Reached { at: Pos, addr: Addr },
    /// The `br` or `blr` at `at` goes some computed distance from this address.
    Anchors { at: Pos, addr: Addr },
    /// The address is an operand of the `sub` (if `kept`) or `cmp` at `at`.
    Measured { at: Pos, addr: Addr, kept: bool },
}

#[derive(Clone, Copy, PartialEq)]
enum Form {
    Page,
    Exact,
    /// Somewhere relative to the address.
    Derived,
}

/// A register that holds a code address on arrival at an instruction.
#[derive(Clone, Copy)]
struct Holder {
    pos: Pos,
    reg: Reg,
    addr: Addr,
    form: Form,
    depth: u8,
    /// The call that it last entered, or 0.
    call: Pos,
}

pub struct Tracer<'a> {
    code: &'a Code<'a>,
    joins: &'a Marks,
    imports: &'a Imports,
    pending: Vec<Holder>,
    pub findings: Vec<Finding>,
}

impl<'a> Tracer<'a> {
    pub fn new(code: &'a Code<'a>, joins: &'a Marks, imports: &'a Imports) -> Self {
        Self { code, joins, imports, pending: Vec::new(), findings: Vec::new() }
    }

    /// Follows the address that the `adrp`, `adr` or literal load at `pos` gives.
    pub fn trace(&mut self, pos: Pos) {
        let start = |reg, addr, form| Holder { pos, reg, addr, form, depth: 0, call: 0 };
        self.pending.clear();
        match Insn::decode(self.code.word(pos), self.code.addr_of(pos)) {
            Insn::Adrp { rd, page } => self.continue_after(start(rd, page, Form::Page)),
            Insn::Adr { rd, target } => self.take(start(rd, target, Form::Exact)),
            Insn::Literal { op, target, .. } => {
                self.findings.push(Finding::Read { addr: target, size: 1 << op.scale() })
            }
            _ => {}
        }
        let mut seen = Seen::default();
        for _ in 0..LIMIT {
            let Some(holder) = self.pending.pop() else { break };
            let key = (holder.pos as u64) << 8 | u64::from(holder.reg.0) << 2 | holder.form as u64;
            if !self.joins.get(holder.pos) || seen.insert(key) {
                self.step(holder);
            }
        }
    }

    fn take(&mut self, holder: Holder) {
        if self.code.pos_of(holder.addr).or(self.code.pos_of(holder.addr.offset(-1))).is_some() {
            self.findings.push(Finding::Taken(holder.addr));
            self.continue_after(holder);
        }
    }

    /// A path that runs off its function's end follows a call that never returns.
    fn continue_after(&mut self, holder: Holder) {
        if !self.code.is_bound(holder.pos + 1) {
            self.pending.push(Holder { pos: holder.pos + 1, ..holder });
        }
    }

    fn step(&mut self, holder: Holder) {
        let word = self.code.word(holder.pos);
        if is_bystander(word, holder.reg) {
            return self.continue_after(holder);
        }
        let (effects, flow) = (Effects::of(word), Flow::of(word));
        if !effects.writes.contains(holder.reg) {
            self.pass(holder, flow);
        }
        if effects.reads.contains(holder.reg) && effects != Effects::UNKNOWN {
            self.note_use(holder, word, effects.writes, flow);
        }
    }

    fn pass(&mut self, holder: Holder, flow: Flow) {
        let is_call = matches!(flow, Flow::Call(_) | Flow::CallTo(_));
        let is_callee_saved = holder.reg.0 >= 19;
        if let Flow::Jump(distance) | Flow::Branch(distance) | Flow::Call(distance) = flow
            && let Some(pos) = self.code.target(holder.pos, distance)
        {
            let depth = holder.depth + u8::from(self.code.is_bound(pos));
            if depth <= DEPTH && !(is_call && is_callee_saved) {
                self.pending.push(Holder {
                    pos,
                    depth,
                    call: if is_call { holder.pos } else { holder.call },
                    ..holder
                });
            }
        }
        if let Flow::Jump(distance) | Flow::Call(distance) = flow
            && self.imports.behind(self.code.addr_of(holder.pos).offset(distance)).scans.contains(holder.reg)
        {
            self.findings.push(Finding::Scanned(holder.addr));
        }
        if flow == Flow::Return && holder.call != 0 {
            self.continue_after(Holder { pos: holder.call, call: 0, ..holder });
        } else if flow.falls_through() && (!is_call || is_callee_saved && !self.is_last_call(holder.pos)) {
            self.continue_after(holder);
        }
    }

    /// Whether the call at `pos` seems never to return, as a panic or a throw does.
    fn is_last_call(&self, pos: Pos) -> bool {
        const SMALL: usize = 64;
        let Flow::Call(distance) = Flow::of(self.code.word(pos)) else { return false };
        let callee = self.code.target(pos, distance).map(|entry| self.code.function_around(entry));
        let may_return = |pos| matches!(Flow::of(self.code.word(pos)), Flow::Return | Flow::Jump(_) | Flow::JumpTo(_));
        callee.is_some_and(|mut callee| callee.len() <= SMALL && !callee.any(may_return))
    }

    fn note_use(&mut self, holder: Holder, word: u32, writes: RegSet, flow: Flow) {
        let Holder { pos: at, reg, addr, form, .. } = holder;
        let finding = match Insn::decode(word, Addr(0)) {
            Insn::Add { rd, imm, .. } if form != Form::Derived => {
                let sum = Holder { reg: rd, addr: addr.offset(imm), form: Form::Derived, ..holder };
                return match form {
                    Form::Page => self.take(Holder { form: Form::Exact, ..sum }),
                    // `f + 1` is how a function pointer is tested against -1 and 0.
                    _ if imm.abs() < 4 => self.continue_after(Holder { addr, ..sum }),
                    _ => self.take(sum),
                };
            }
            Insn::Move { rd, .. } => return self.continue_after(Holder { reg: rd, ..holder }),
            Insn::Access { op, rn, offset, .. } if rn == reg && form != Form::Derived => {
                Finding::Read { addr: addr.offset(offset), size: 1 << op.scale() }
            }
            _ if Effects::memory_base(word) == Some(reg) => Finding::Scanned(addr),
            _ if Effects::memory_base(word).is_some() && form == Form::Page => return,
            _ if Effects::memory_base(word).is_some() => Finding::Stored(addr),
            _ if matches!(flow, Flow::JumpTo(_) | Flow::CallTo(_)) => match form {
                Form::Derived => Finding::Anchors { at, addr },
                _ => Finding::Reached { at, addr },
            },
            _ => match Computed::decode(word) {
                Computed::Difference { kept } => Finding::Measured { at, addr, kept },
                computed => {
                    let form = if matches!(computed, Computed::Select { .. }) { form } else { Form::Derived };
                    return writes.iter().for_each(|reg| self.continue_after(Holder { reg, form, ..holder }));
                }
            },
        };
        self.findings.push(finding);
    }
}

impl Finding {
    pub fn addr(self) -> Addr {
        match self {
            Self::Taken(addr) | Self::Scanned(addr) | Self::Stored(addr) => addr,
            Self::Read { addr, .. }
            | Self::Reached { addr, .. }
            | Self::Anchors { addr, .. }
            | Self::Measured { addr, .. } => addr,
        }
    }
}
