//! What the program does with the addresses of its own code.
//!
//! Data among the instructions, jump-table anchors and self-checksums all start the same way:
//! some instruction builds an address in a code section. This follows each such address forward,
//! into direct callees and through memory too, and reports where it ends up. It gathers evidence
//! against rewriting; nothing is proved by what it fails to find.

mod memory;
mod replay;
mod trail;

use self::replay::{Edge, Replay};
use self::trail::{Hop, Trail, Trails};
use super::Sources;
use super::imports::{Habits, Imports};
use crate::addr::Addr;
use crate::arm64::convention::{ARGUMENTS, SWIFT_ERROR, TEMPORARIES};
use crate::arm64::{
    Computed, Effects, Flow, Insn, Reg, RegSet, Test, extent, is_64_bit, is_bystander, steps_through_memory,
};
use crate::graph::{Marks, Seen};
use crate::read::{Code, Pos, has_swift};

/// Instructions followed from one reference in its own function or as a page, and in all others.
const OWN_LIMIT: usize = 1 << 16;
const CALLEE_LIMIT: usize = 2048;
/// How many calls deep an address is followed.
const DEPTH: u8 = 4;
/// The same in a register that carries no arguments, which only outlined code and helpers read.
const SCRATCH_DEPTH: u8 = 2;
/// How often a search is made again without the ways that tags rule out. What is left then stands.
const REFUTATIONS: usize = 32;
/// The most bytes that count as a look at a few instructions, and not as a copy of the code.
const FEW_WORDS: u64 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Finding {
    /// A register holds this address.
    Taken(Addr),
    /// Exactly these bytes are accessed.
    Read { addr: Addr, size: u64 },
    /// Some words are accessed here, which may be a part of a larger constant.
    Peeked(Addr),
    /// Memory is accessed from here on, to an unknown extent.
    Scanned(Addr),
    /// The same, through a variable that held this address at some time.
    PerhapsScanned(Addr),
    /// Memory is read in sequence from the header, or unless `sure` from some distance past it.
    Swept { addr: Addr, sure: bool },
    /// The search for the uses of this address, or of this page of code, reached a limit.
    Lost { addr: Addr, is_page: bool },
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
    /// Whether that call is passing on a Swift error. Its results are then whatever was left in their registers.
    has_thrown: bool,
    /// The address before any constant was added to it.
    root: Addr,
    source: Source,
    trail: Trail,
}

impl Holder {
    fn new(pos: Pos, reg: Reg, addr: Addr, form: Form) -> Self {
        Self {
            pos,
            reg,
            addr,
            form,
            depth: 0,
            call: 0,
            has_thrown: false,
            root: addr,
            source: Source::Instruction,
            trail: Trail::default(),
        }
    }
}

/// A read from a function's start on, which counts only if the program can take the path to it.
#[derive(Clone, Copy)]
struct Scan {
    holder: Holder,
    /// The register that holds the number of bytes, if an import reads them.
    length: Option<Reg>,
}

pub struct Tracer<'a> {
    sources: Sources<'a>,
    code: &'a Code<'a>,
    joins: &'a Marks,
    imports: &'a Imports,
    pending: Vec<Holder>,
    seen: Seen,
    trails: Trails,
    /// The path so far, before any register holds an address of code.
    lead: Trail,
    /// Where the address that is being followed was loaded from.
    record: Option<Addr>,
    /// The edges that a tag rules out in this search.
    barred: Vec<Edge>,
    scans: Vec<Scan>,
    /// Each instruction that has read at an exact address in this search, with that address.
    readers: Vec<(Pos, Addr)>,
    pub findings: Vec<Finding>,
}

impl<'a> Tracer<'a> {
    pub fn new(sources: Sources<'a>, joins: &'a Marks, imports: &'a Imports) -> Self {
        let (pending, seen, trails, lead, record, barred, scans, readers, findings) = Default::default();
        let code = sources.code;
        Self { sources, code, joins, imports, pending, seen, trails, lead, record, barred, scans, readers, findings }
    }

    /// Starts a path that leads to [`Tracer::trace_pointer`].
    pub fn set_out(&mut self, origin: Pos) {
        (self.lead, self.record) = (self.trails.set_out(origin), None);
    }

    /// Notes a branch or a call on that path.
    pub fn lead_through(&mut self, from: Pos, to: Pos) {
        self.lead = self.trails.extend(self.lead, Hop::branch(from, to, 0));
    }

    /// Follows the address that the `adrp`, `adr` or literal load at `pos` gives.
    pub fn trace(&mut self, pos: Pos) {
        self.set_out(pos);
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

    /// Follows the pointer that `pos` loads from `place` into `reg`, and returns whether code may be read through it.
    pub fn trace_pointer(&mut self, pos: Pos, reg: Reg, place: Addr, target: Addr, is_constant: bool) -> bool {
        let (known, source) = (self.findings.len(), if is_constant { Source::Memory } else { Source::Variable });
        if self.code.pos_of(target).is_some() {
            self.record = Some(place);
            self.continue_after(Holder { source, trail: self.lead, ..Holder::new(pos, reg, target, Form::Exact) });
            self.run();
        }
        self.findings[known..]
            .iter()
            .any(|finding| !matches!(finding, Finding::Measured { kept: false, .. } | Finding::Lost { .. }))
    }

    /// Whether memory is read in sequence from the header, which `pos` puts in `reg`, or if
    /// `anywhere` from some distance past it. Programs do all else with their header for other reasons.
    pub fn sweeps(&mut self, pos: Pos, reg: Reg, header: Addr, anywhere: bool) -> bool {
        self.continue_after(Holder::new(pos, reg, header, Form::Exact));
        self.run_aside().iter().any(|finding| matches!(*finding, Finding::Swept { sure, .. } if sure || anywhere))
    }

    /// Whether the code at `entry` reads through its return address, or returns some way past it.
    pub fn looks_past_call(&mut self, entry: Pos) -> bool {
        self.set_out(entry);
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

    /// Follows the pending holder. The search takes both ways at a branch, so one that finds a scan
    /// on a path which a tag rules out is made again without that way.
    fn run(&mut self) {
        let Some(&first) = self.pending.last() else { return };
        self.barred.clear();
        for round in 1..=REFUTATIONS {
            let barred = self.barred.len();
            self.search();
            for scan in std::mem::take(&mut self.scans) {
                self.weigh(scan, barred, round == REFUTATIONS);
            }
            if self.barred.len() == barred {
                return;
            }
            self.pending.push(first);
        }
    }

    /// Keeps a scan, or bars an edge of its path. The search has avoided the first `avoided` edges.
    fn weigh(&mut self, Scan { holder, length }: Scan, avoided: usize, is_last_round: bool) {
        let (addr, hops) = (holder.addr, self.trails.hops(holder.trail));
        // The verifier knows no tags, and takes a load in the line after the address for a read of its first word.
        if holder.source == Source::Instruction && self.is_in_own_function(holder) {
            self.findings.push(Finding::Read { addr, size: 1 });
        }
        match Replay::run(self.sources, self.joins, self.record, self.trails.origin, &hops, holder.pos) {
            // The search cannot avoid an edge that comes before the address is loaded, so no way is left.
            Err(edge) if self.barred[..avoided].contains(&edge) => {}
            Err(edge) if !is_last_round => self.barred.push(edge),
            Ok(replay) if let Some(size @ ..=FEW_WORDS) = length.and_then(|reg| replay.number(reg)) => {
                self.findings.extend([Finding::Read { addr, size }, Finding::Peeked(addr)]);
            }
            _ => self.findings.push(Finding::Scanned(addr)),
        }
    }

    fn search(&mut self) {
        let (mut own_fuel, mut callee_fuel) = (OWN_LIMIT, CALLEE_LIMIT);
        self.seen.clear();
        self.readers.clear();
        while let Some(holder) = self.pending.pop() {
            // Entries are found only here: in the reference's own function, and wherever a page goes.
            let finds_entries = holder.form == Form::Page || self.is_in_own_function(holder);
            let fuel = if finds_entries { &mut own_fuel } else { &mut callee_fuel };
            match self.next_of_interest(holder, fuel) {
                Some(pos) => self.step(Holder { pos, ..holder }),
                None if *fuel == 0 => self.note_lost(holder),
                None => {}
            }
        }
    }

    fn is_in_own_function(&self, holder: Holder) -> bool {
        self.code.function_of(holder.pos) == self.code.function_of(self.trails.origin)
    }

    fn note_lost(&mut self, holder: Holder) {
        self.findings.push(Finding::Lost { addr: holder.addr, is_page: holder.form == Form::Page });
    }

    /// Runs on to the next instruction that branches or may name the holder's register, unless the path ends first.
    fn next_of_interest(
        &mut self,
        Holder { mut pos, reg, form, has_thrown, .. }: Holder,
        fuel: &mut usize,
    ) -> Option<Pos> {
        let kind = [Form::Page, Form::Exact, Form::Derived].iter().position(|&plain| plain == form).unwrap_or(3) as u64;
        loop {
            *fuel = fuel.checked_sub(1)?;
            if self.joins.get(pos)
                && !self.seen.insert((pos as u64) << 8 | u64::from(has_thrown) << 7 | u64::from(reg.0) << 2 | kind)
            {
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
        let taken_on_error = self.swift_error_test(holder, flow);
        if let Flow::Jump(distance) | Flow::Branch(distance) | Flow::Call(distance) = flow
            && let Some(pos) = self.code.target(holder.pos, distance)
        {
            let depth = holder.depth + u8::from(self.code.is_bound(pos));
            let limit = if TEMPORARIES.contains(holder.reg) { SCRATCH_DEPTH.max(holder.depth) } else { DEPTH };
            if depth <= limit && !(is_call && is_callee_saved) && !self.is_barred(holder, true) {
                let call = if is_call { holder.pos } else { holder.call };
                let trail = self.trails.extend(holder.trail, Hop::branch(holder.pos, pos, call));
                let has_thrown = !is_call && holder.has_thrown || taken_on_error == Some(true);
                self.pending.push(Holder { pos, depth, call, has_thrown, trail, ..holder });
            } else if depth > limit && ARGUMENTS.contains(holder.reg) && holder.form == Form::Exact {
                self.note_lost(holder);
            }
        }
        if let Flow::Jump(distance) | Flow::Call(distance) = flow
            && self.code.target(holder.pos, distance).is_none()
            && let habits = self.imports.behind(self.code.addr_of(holder.pos).offset(distance))
            && habits.scans.contains(holder.reg)
            && !matches!(holder.form, Form::Behind(_))
        {
            if habits.hashes { self.note_sweep(holder, true) } else { self.note_import_read(holder, habits) }
        }
        if flow == Flow::Return && holder.call != 0 && !holder.has_thrown {
            let trail = self.trails.extend(holder.trail, Hop::branch(holder.pos, holder.call + 1, 0));
            self.continue_after(Holder { pos: holder.call, call: 0, trail, ..holder });
        } else if flow.falls_through()
            && !self.is_barred(holder, false)
            && (!is_call || is_callee_saved && !self.is_last_call(holder.pos))
        {
            self.continue_after(Holder { has_thrown: holder.has_thrown || taken_on_error == Some(false), ..holder });
        }
    }

    /// If a callee tests for a Swift error here, whether it branches when there is one.
    fn swift_error_test(&self, holder: Holder, flow: Flow) -> Option<bool> {
        let is_in_callee = matches!(flow, Flow::Branch(_)) && holder.call != 0;
        match is_in_callee.then(|| Test::of_branch(self.code.word(holder.pos)))? {
            Test::Bits { reg: SWIFT_ERROR, mask: u64::MAX, if_any_set } if has_swift(self.sources.image) => {
                Some(if_any_set)
            }
            _ => None,
        }
    }

    fn is_barred(&self, holder: Holder, is_taken: bool) -> bool {
        self.barred.contains(&Edge { branch: holder.pos, is_taken, call: holder.call })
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
        match holder.addr {
            addr if !self.touches_code(addr) => self.findings.push(Finding::Swept { addr, sure }),
            addr if holder.source == Source::Variable => self.findings.push(Finding::PerhapsScanned(addr)),
            _ => self.note_scan(holder, None),
        }
    }

    /// A string ends at its first zero byte, which code has every few words, so it is no checksum.
    fn note_import_read(&mut self, holder: Holder, habits: Habits) {
        match habits.reads_string {
            true => self.note(holder, Finding::Peeked(holder.addr)),
            false => self.note_scan(holder, habits.length),
        }
    }

    /// Only a scan from a function's start passes for a checksum, and so is worth a closer look.
    fn note_scan(&mut self, holder: Holder, length: Option<Reg>) {
        let is_start = self.code.pos_of(holder.addr).is_some_and(|pos| self.code.is_bound(pos));
        match is_start && holder.source >= Source::Memory {
            true => self.scans.push(Scan { holder, length }),
            false => self.note(holder, Finding::Scanned(holder.addr)),
        }
    }

    /// Notes an access through the holder's register.
    fn note_access(&mut self, holder: Holder, word: u32) {
        let Holder { pos, addr, form, .. } = holder;
        // A vectorised loop starts with its pointer some way in, and reads behind it.
        if holder.root != addr && extent(word).is_none() {
            self.note_scan(Holder { addr: holder.root, ..holder }, None);
        }
        match extent(word) {
            Some((offset, size)) if form != Form::Derived => {
                self.readers.extend((form == Form::Exact).then_some((pos, addr)));
                self.note(holder, Finding::Read { addr: addr.offset(offset), size });
                if !matches!(Insn::decode(word, Addr(0)), Insn::Access { .. }) {
                    self.note(holder, Finding::Peeked(addr));
                }
            }
            _ if steps_through_memory(word) => self.note_sweep(holder, form == Form::Exact),
            // A loop has come round with the address advanced, so it reads on from where it began.
            _ if let Some(&(_, first)) = self.readers.iter().find(|reader| reader.0 == pos) => {
                self.note_scan(Holder { addr: first, ..holder }, None);
                self.note_scan(holder, None);
            }
            _ => self.note_scan(holder, None),
        }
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
                    Form::Page => self.take(Holder { form: Form::Exact, root: sum.addr, ..sum }),
                    // `f + 1` is how a function pointer is tested against -1 and 0.
                    _ if imm.abs() < 4 => self.continue_after(Holder { addr, ..sum }),
                    _ => self.take(sum),
                };
            }
            Insn::Move { rd, .. } => return self.continue_after(Holder { reg: rd, ..holder }),
            _ if Effects::memory_base(word) == Some(reg) => return self.note_access(holder, word),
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
                Computed::Difference { kept } => Finding::Measured { at, addr, kept, is_first: Reg::rn(word) == reg },
                // No address fits in a result of 32 bits.
                _ if !is_64_bit(word) => return,
                computed => {
                    if matches!(computed, Computed::Sum { .. }) && form == Form::Exact {
                        self.note(holder, Finding::Indexed(addr));
                    }
                    let next = match computed {
                        Computed::Select { rn, rm } => {
                            let condition = (rn != rm).then_some(rn == reg);
                            let hop = Hop { condition, ..Hop::branch(at, at + 1, holder.call) };
                            Holder { trail: self.trails.extend(holder.trail, hop), ..holder }
                        }
                        _ => Holder { form: Form::Derived, ..holder },
                    };
                    return writes.iter().for_each(|reg| self.continue_after(Holder { reg, ..next }));
                }
            },
        };
        self.note(holder, finding);
    }
}

impl Finding {
    pub fn addr(self) -> Addr {
        match self {
            Self::Taken(addr) | Self::Scanned(addr) | Self::Stored(addr) => addr,
            Self::Peeked(addr) | Self::PerhapsScanned(addr) | Self::Indexed(addr) | Self::Witness(addr) => addr,
            Self::Read { addr, .. }
            | Self::Lost { addr, .. }
            | Self::Swept { addr, .. }
            | Self::Assigned { addr, .. }
            | Self::Reached { addr, .. }
            | Self::Anchors { addr, .. }
            | Self::Measured { addr, .. } => addr,
        }
    }
}
