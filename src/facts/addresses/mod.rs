//! What the program does with the addresses of its own code.
//!
//! Data among the instructions, jump-table anchors and self-checksums all start the same way:
//! some instruction builds an address in a code section. This follows each such address forward,
//! into direct callees and through memory too, and reports where it ends up. It gathers evidence
//! against rewriting; nothing is proved by what it fails to find.

mod memory;

pub use self::memory::Transfer;
use super::body::Seen;
use super::imports::Imports;
use super::marks::Marks;
use crate::addr::Addr;
use crate::arm64::{Computed, Effects, Flow, Insn, Reg, RegSet, is_bystander};
use crate::read::{Code, Pos};

/// Instructions followed from one reference.
const LIMIT: usize = 2048;
/// How many calls deep an address is followed.
const DEPTH: u8 = 4;
/// The same in a register that carries no arguments, which only outlined code and helpers read.
const SCRATCH_DEPTH: u8 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Finding {
    /// A register holds this address.
    Taken(Addr),
    /// Exactly these bytes are accessed.
    Read { addr: Addr, size: u64 },
    /// Memory is accessed from here on, to an unknown extent.
    Scanned(Addr),
    /// The same, through a variable that held this address at some time.
    PerhapsScanned(Addr),
    /// Memory is read in sequence from the header, or unless `sure` from some distance past it.
    Swept { addr: Addr, sure: bool },
    /// A variable is added to the address.
    Indexed(Addr),
    /// The instruction here leads to a pointer through which code is read.
    Witness(Addr),
    /// The address, or one computed from it, is stored to memory.
    Stored(Addr),
    /// The address is stored in the global at `place`.
    Assigned { place: Addr, addr: Addr },
    /// The `br` or `blr` at `at` goes to this address.
    Reached { at: Pos, addr: Addr },
    /// The `br`, `blr` or `ret` at `at` goes some computed distance from this address.
    Anchors { at: Pos, addr: Addr },
    /// The address is the first operand, or the second, of the `sub` (if `kept`) or `cmp` at `at`.
    Measured { at: Pos, addr: Addr, kept: bool, is_first: bool },
}

#[derive(Clone, Copy, PartialEq)]
enum Form {
    Page,
    Exact,
    /// Somewhere relative to the address.
    Derived,
    /// The address of a structure, which holds the address so many bytes in.
    Behind(u8),
}

/// Where an address came from, the least sure first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    /// Memory that held it at some time. A lazy value, say, holds its initialiser only until it is used.
    Variable,
    /// Constant data, or a stack slot.
    Memory,
    Instruction,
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
    source: Source,
}

impl Holder {
    fn new(pos: Pos, reg: Reg, addr: Addr, form: Form) -> Self {
        Self { pos, reg, addr, form, depth: 0, call: 0, source: Source::Instruction }
    }
}

pub struct Tracer<'a> {
    code: &'a Code<'a>,
    joins: &'a Marks,
    imports: &'a Imports,
    pending: Vec<Holder>,
    seen: Seen,
    pub findings: Vec<Finding>,
}

impl<'a> Tracer<'a> {
    pub fn new(code: &'a Code<'a>, joins: &'a Marks, imports: &'a Imports) -> Self {
        Self { code, joins, imports, pending: Vec::new(), seen: Seen::default(), findings: Vec::new() }
    }

    /// Follows the address that the `adrp`, `adr` or literal load at `pos` gives.
    pub fn trace(&mut self, pos: Pos) {
        match Insn::decode(self.code.word(pos), self.code.addr_of(pos)) {
            Insn::Adrp { rd, page } => self.continue_after(Holder::new(pos, rd, page, Form::Page)),
            Insn::Adr { rd, target } => self.take(Holder::new(pos, rd, target, Form::Exact)),
            Insn::Literal { op, target, .. } if self.code.pos_of(target).is_some() => {
                self.findings.push(Finding::Read { addr: target, size: 1 << op.scale() })
            }
            _ => {}
        }
        self.run();
    }

    /// Follows the pointer that `pos` loads into `reg`, and returns whether code may be read through it.
    pub fn trace_pointer(&mut self, pos: Pos, reg: Reg, target: Addr, is_constant: bool) -> bool {
        let (known, source) = (self.findings.len(), if is_constant { Source::Memory } else { Source::Variable });
        if self.code.pos_of(target).is_some() {
            self.continue_after(Holder { source, ..Holder::new(pos, reg, target, Form::Exact) });
            self.run();
        }
        self.findings[known..].iter().any(|finding| !matches!(finding, Finding::Measured { kept: false, .. }))
    }

    /// Whether memory is read in sequence from the header, which `pos` puts in `reg`, or if
    /// `anywhere` from some distance past it. Programs do all else with their header for other reasons.
    pub fn sweeps(&mut self, pos: Pos, reg: Reg, header: Addr, anywhere: bool) -> bool {
        self.continue_after(Holder::new(pos, reg, header, Form::Exact));
        self.run_aside().iter().any(|finding| matches!(*finding, Finding::Swept { sure, .. } if sure || anywhere))
    }

    /// Whether the code at `entry` reads through its return address, or returns some way past it.
    pub fn looks_past_call(&mut self, entry: Pos) -> bool {
        // Any address in code can stand for the callers'.
        self.pending.push(Holder::new(entry, Reg::LR, self.code.addr_of(entry), Form::Exact));
        let looks =
            |finding: &Finding| matches!(finding, Finding::Read { .. } | Finding::Scanned(_) | Finding::Anchors { .. });
        self.run_aside().iter().any(looks)
    }

    /// Returns the findings, and does not keep them.
    fn run_aside(&mut self) -> Vec<Finding> {
        let known = self.findings.len();
        self.run();
        self.findings.split_off(known)
    }

    fn run(&mut self) {
        let mut fuel = LIMIT;
        self.seen.clear();
        while let Some(holder) = self.pending.pop() {
            if let Some(pos) = self.next_of_interest(holder, &mut fuel) {
                self.step(Holder { pos, ..holder });
            }
        }
    }

    /// Runs on to the next instruction that branches or may name the holder's register, unless the path ends first.
    fn next_of_interest(&mut self, Holder { mut pos, reg, form, .. }: Holder, fuel: &mut usize) -> Option<Pos> {
        let kind = [Form::Page, Form::Exact, Form::Derived].iter().position(|&plain| plain == form).unwrap_or(3) as u64;
        loop {
            *fuel = fuel.checked_sub(1)?;
            if self.joins.get(pos) && !self.seen.insert((pos as u64) << 8 | u64::from(reg.0) << 2 | kind) {
                return None;
            } else if !is_bystander(self.code.word(pos), reg) {
                return Some(pos);
            }
            pos += 1;
            if self.code.is_bound(pos) {
                return None;
            }
        }
    }

    /// Whether `addr` is in code, or at its end.
    fn touches_code(&self, addr: Addr) -> bool {
        self.code.pos_of(addr).or(self.code.pos_of(addr.offset(-1))).is_some()
    }

    fn take(&mut self, holder: Holder) {
        if self.touches_code(holder.addr) {
            self.note(holder, Finding::Taken(holder.addr));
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
            let limit = if (8..=17).contains(&holder.reg.0) { SCRATCH_DEPTH.max(holder.depth) } else { DEPTH };
            if depth <= limit && !(is_call && is_callee_saved) {
                self.pending.push(Holder {
                    pos,
                    depth,
                    call: if is_call { holder.pos } else { holder.call },
                    ..holder
                });
            }
        }
        if let Flow::Jump(distance) | Flow::Call(distance) = flow
            && self.code.target(holder.pos, distance).is_none()
            && let habits = self.imports.behind(self.code.addr_of(holder.pos).offset(distance))
            && habits.scans.contains(holder.reg)
            && !matches!(holder.form, Form::Behind(_))
        {
            if habits.hashes { self.note_sweep(holder, true) } else { self.note(holder, Finding::Scanned(holder.addr)) }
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

    /// Notes that bytes are read in sequence, and whether the first is `sure` to be the holder's own.
    fn note_sweep(&mut self, holder: Holder, sure: bool) {
        self.findings.push(match holder.addr {
            addr if !self.touches_code(addr) => Finding::Swept { addr, sure },
            addr if holder.source == Source::Variable => Finding::PerhapsScanned(addr),
            addr => Finding::Scanned(addr),
        });
    }

    /// Keeps a finding if the holder's source is good enough for it.
    fn note(&mut self, holder: Holder, finding: Finding) {
        let needed = match finding {
            Finding::Stored(_) | Finding::Reached { .. } | Finding::Anchors { .. } => Source::Instruction,
            Finding::Measured { .. } => Source::Variable,
            _ => Source::Memory,
        };
        self.findings.extend((holder.source >= needed).then_some(finding));
    }

    fn note_use(&mut self, holder: Holder, word: u32, writes: RegSet, flow: Flow) {
        let Holder { pos: at, reg, addr, form, .. } = holder;
        if let Form::Behind(distance) = form {
            return self.follow_structure(holder, distance.into(), word);
        }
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
            _ if Effects::memory_base(word) == Some(reg) && steps_through_memory(word) => {
                return self.note_sweep(holder, form == Form::Exact);
            }
            _ if Effects::memory_base(word) == Some(reg) => Finding::Scanned(addr),
            _ if Effects::memory_base(word).is_some() && form == Form::Page => return,
            _ if Effects::memory_base(word).is_some() => {
                self.follow_store(holder, word);
                Finding::Stored(addr)
            }
            _ if matches!(flow, Flow::JumpTo(_) | Flow::CallTo(_) | Flow::Return) => match form {
                Form::Derived => Finding::Anchors { at, addr },
                _ if flow == Flow::Return => return,
                _ => Finding::Reached { at, addr },
            },
            _ => match Computed::decode(word) {
                Computed::Difference { kept } => {
                    Finding::Measured { at, addr, kept, is_first: Reg::at(word, 5) == reg }
                }
                computed => {
                    if matches!(computed, Computed::Sum { .. }) && form == Form::Exact {
                        self.note(holder, Finding::Indexed(addr));
                    }
                    let form = if matches!(computed, Computed::Select { .. }) { form } else { Form::Derived };
                    return writes.iter().for_each(|reg| self.continue_after(Holder { reg, form, ..holder }));
                }
            },
        };
        self.note(holder, finding);
    }
}

/// Whether a load is of the kind that a loop over an array makes: it advances its base, or has an
/// index that counts elements. A walk over load commands adds their sizes instead.
fn steps_through_memory(word: u32) -> bool {
    let is_post_indexed = word & 0x3b60_0c00 == 0x3840_0400;
    let is_scaled = word >> 12 & 1 == 1;
    is_post_indexed
        || matches!(Computed::decode(word), Computed::IndexedLoad { op, .. } if is_scaled || op.scale() == 0)
}

impl Finding {
    pub fn addr(self) -> Addr {
        match self {
            Self::Taken(addr) | Self::Scanned(addr) | Self::Stored(addr) => addr,
            Self::PerhapsScanned(addr) | Self::Indexed(addr) | Self::Witness(addr) => addr,
            Self::Read { addr, .. }
            | Self::Swept { addr, .. }
            | Self::Assigned { addr, .. }
            | Self::Reached { addr, .. }
            | Self::Anchors { addr, .. }
            | Self::Measured { addr, .. } => addr,
        }
    }
}
