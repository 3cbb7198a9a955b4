//! What the program does with the addresses of its own code.
//!
//! Data among the instructions, jump-table anchors and self-checksums all start the same way:
//! some instruction builds an address in a code section. This follows each such address forward,
//! into direct callees and through memory too, and reports where it ends up. It gathers evidence
//! against rewriting; nothing is proved by what it fails to find.

mod memory;
mod path;
mod replay;

use std::ops::Range;

use self::path::{Hop, PathId, Paths};
use self::replay::{Edge, Replay};
use super::Sources;
use super::imports::{Behaviour, Imports};
use crate::addr::Addr;
use crate::arm64::convention::{ARGUMENTS, SWIFT_ERROR, TEMPORARIES};
use crate::arm64::{
    Computed, Effects, Extent, Flow, Insn, Reg, RegSet, Test, extent, ignores_register, is_64_bit, is_plain_store,
    steps_through_memory,
};
use crate::graph::{Marks, Seen};
use crate::read::{Code, Pos, has_swift};

/// How many instructions are followed from one reference: within its own function, or anywhere while the
/// register holds only a page.
const OWN_LIMIT: usize = 1 << 16;
/// How many instructions are followed from one reference in all other functions.
const CALLEE_LIMIT: usize = 2048;
/// How many calls deep an address is followed.
const DEPTH: u8 = 4;
/// The same limit for a register that carries no arguments. Only outlined code and helpers read such a register.
const SCRATCH_DEPTH: u8 = 2;
/// How many times a search is repeated without the edges that tags rule out. Any scan still found then counts.
const REFUTATIONS: usize = 32;
/// The most bytes that an import may read for that to count as inspecting a few instructions, not copying
/// the code.
const FEW_WORDS: u64 = 64;

/// One use that the program makes of an address in its code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Finding {
    /// A register holds this address.
    Taken(Addr),
    /// Exactly these bytes are accessed.
    Read { addr: Addr, size: u64 },
    /// These bytes are read through the `adr` or literal load at `at`, which leads past a function's start. That is
    /// how assembly reads a constant among its instructions.
    InlineConstant { at: Pos, addr: Addr, size: u32 },
    /// Some words are accessed here, which may be a part of a larger constant.
    PartlyRead(Addr),
    /// Memory is accessed from here on, to an unknown extent.
    Scanned(Addr),
    /// As `Scanned`, but through a variable that may hold something else by then.
    PerhapsScanned(Addr),
    /// Memory is read in sequence from the Mach-O header. Unless `sure`, the read may start some way past it.
    ScannedFromHeader { addr: Addr, sure: bool },
    /// The search for the uses of this address, or of this page of code, reached a limit.
    LimitReached { addr: Addr, is_page: bool },
    /// A variable is added to the address.
    Indexed(Addr),
    /// The instruction at this address helps to load a pointer through which code is read.
    LoadsCodePointer(Addr),
    /// The address, or one computed from it, is stored to memory.
    Stored(Addr),
    /// The address is stored in the global at `place`.
    Assigned { place: Addr, addr: Addr },
    /// The `br` or `blr` at `at` goes to this address.
    Reached { at: Pos, addr: Addr },
    /// The `br`, `blr` or `ret` at `at` goes to this address plus a computed distance.
    BranchBase { at: Pos, addr: Addr },
    /// The address is an operand of the instruction at `at`, which is a `sub` if `kept` and otherwise a `cmp`.
    Subtracted { at: Pos, addr: Addr, kept: bool, is_first: bool },
}

/// How the value in a register relates to the address that is being followed.
#[derive(Clone, Copy, PartialEq)]
enum Form {
    Page,
    Exact,
    /// The address plus some offset.
    Derived,
    /// The address of a structure that stores the address at this offset.
    InStructure(u8),
}

/// Where an address came from, in order of rising certainty.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    /// Memory that held the address at some time. A lazy value, for example, holds its initialiser only
    /// until first use.
    Variable,
    /// Constant data, or a stack slot.
    Memory,
    Instruction,
}

/// A code address in a register, on arrival at the instruction at `pos`.
#[derive(Clone, Copy)]
struct Tracked {
    pos: Pos,
    reg: Reg,
    addr: Addr,
    form: Form,
    depth: u8,
    /// The call through which the path last entered a function, or 0 if there is none.
    call: Pos,
    /// Whether that callee is passing on a Swift error. Its result registers then hold only leftovers.
    has_thrown: bool,
    /// The address before any constant was added to it.
    root: Addr,
    source: Source,
    path: PathId,
}

impl Tracked {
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
            path: PathId::default(),
        }
    }
}

/// A read that starts at a function and has no known end. It counts only if the program can take the path to it.
#[derive(Clone, Copy)]
struct Scan {
    tracked: Tracked,
    /// The register that holds the number of bytes, if an import reads them.
    length: Option<Reg>,
}

/// Follows addresses of code forward, and collects a [`Finding`] for each use.
pub struct Tracer<'a> {
    sources: Sources<'a>,
    code: &'a Code<'a>,
    joins: &'a Marks,
    imports: &'a Imports,
    pending: Vec<Tracked>,
    seen: Seen,
    paths: Paths,
    /// The function in which the paths start.
    own_function: Range<Pos>,
    /// The part of the path that comes before any register holds an address of code.
    prefix: PathId,
    /// Where the address that is being followed was loaded from, if it was loaded.
    record: Option<Addr>,
    /// The edges that a tag rules out in this search.
    refuted: Vec<Edge>,
    scans: Vec<Scan>,
    /// Each instruction that has read at an exact address in this search, with that address.
    readers: Vec<(Pos, Addr)>,
    pub findings: Vec<Finding>,
}

impl<'a> Tracer<'a> {
    pub fn new(sources: Sources<'a>, joins: &'a Marks, imports: &'a Imports) -> Self {
        let (pending, seen, paths, own_function, prefix, record, refuted, scans, readers, findings) =
            Default::default();
        let code = sources.code;
        Self {
            sources,
            code,
            joins,
            imports,
            pending,
            seen,
            paths,
            own_function,
            prefix,
            record,
            refuted,
            scans,
            readers,
            findings,
        }
    }

    /// Starts a new path at `origin`, for [`Tracer::trace_pointer`] to continue.
    pub fn start_path(&mut self, origin: Pos) {
        (self.prefix, self.record) = (self.paths.start_path(origin), None);
        self.own_function = self.code.function_around(origin);
    }

    /// Adds a branch or a call to that path.
    pub fn extend_path(&mut self, from: Pos, to: Pos) {
        self.prefix = self.paths.extend(self.prefix, Hop::branch(from, to, 0));
    }

    /// Follows the address that the `adrp`, `adr` or literal load at `pos` gives.
    pub fn trace(&mut self, pos: Pos) {
        self.start_path(pos);
        let (known, insn) = (self.findings.len(), Insn::decode(self.code.word(pos), self.code.addr_of(pos)));
        match insn {
            Insn::Adrp { rd, page } => self.continue_after(Tracked::new(pos, rd, page, Form::Page)),
            Insn::Adr { rd, target } => self.take(Tracked::new(pos, rd, target, Form::Exact)),
            Insn::Literal { op, target, .. } if self.code.pos_of(target).is_some() => {
                self.findings.push(Finding::Read { addr: target, size: 1 << op.scale() })
            }
            _ => {}
        }
        self.run();
        // A pointer to a function's start often seems to be read, on a path where its register holds something else.
        if let Insn::Adr { target, .. } | Insn::Literal { target, .. } = insn
            && self.code.pos_of(target).is_some_and(|target| !self.code.is_bound(target))
        {
            self.note_inline_constants(pos, known);
        }
    }

    /// Adds a [`Finding::InlineConstant`] for each read among the findings from index `known` on, all of which come
    /// from the instruction at `at`.
    fn note_inline_constants(&mut self, at: Pos, known: usize) {
        let (code, own) = (self.code, &self.findings[known..]);
        // The anchor of a jump table is code. Its register may seem to be read on a path that is never taken.
        if own.iter().any(|finding| matches!(finding, Finding::BranchBase { .. })) {
            return;
        }
        let constant = |finding: &Finding| {
            let addr = finding.addr();
            let pos = code.pos_of(addr)?;
            let size = match *finding {
                Finding::Read { size, .. } => size,
                // A read of unknown length is taken to end where a branch arrives.
                Finding::Scanned(_) | Finding::PartlyRead(_) => {
                    let end = code.function_around(pos).end;
                    let join = (pos..end).take(OWN_LIMIT).find(|&pos| self.joins.get(pos));
                    4 * (join.unwrap_or(end) - pos) as u64
                }
                _ => return None,
            };
            Some(Finding::InlineConstant { at, addr, size: size as u32 })
        };
        let constants: Vec<_> = own.iter().filter_map(constant).collect();
        self.findings.extend(constants);
    }

    /// Follows the pointer that `pos` loads from `place` into `reg`, and returns whether code may be read through it.
    pub fn trace_pointer(&mut self, pos: Pos, reg: Reg, place: Addr, target: Addr, is_constant: bool) -> bool {
        let (known, source) = (self.findings.len(), if is_constant { Source::Memory } else { Source::Variable });
        if self.code.pos_of(target).is_some() {
            self.record = Some(place);
            self.continue_after(Tracked { source, path: self.prefix, ..Tracked::new(pos, reg, target, Form::Exact) });
            self.run();
        }
        self.findings[known..]
            .iter()
            .any(|finding| !matches!(finding, Finding::Subtracted { kept: false, .. } | Finding::LimitReached { .. }))
    }

    /// Whether memory is read in sequence from the header, whose address `pos` puts in `reg`. With
    /// `anywhere`, a read that starts some way past the header counts too. Other uses of the header are
    /// ignored, because programs have many harmless reasons for them.
    pub fn scans_from_header(&mut self, pos: Pos, reg: Reg, header: Addr, anywhere: bool) -> bool {
        self.continue_after(Tracked::new(pos, reg, header, Form::Exact));
        self.run_separately()
            .iter()
            .any(|finding| matches!(*finding, Finding::ScannedFromHeader { sure, .. } if sure || anywhere))
    }

    /// Whether the code at `entry` reads through its return address, or returns some way past it.
    pub fn uses_return_address(&mut self, entry: Pos) -> bool {
        self.start_path(entry);
        // The real return addresses are many, and any address in code can stand in for them.
        self.pending.push(Tracked::new(entry, Reg::LR, self.code.addr_of(entry), Form::Exact));
        let looks = |finding: &Finding| {
            matches!(finding, Finding::Read { .. } | Finding::Scanned(_) | Finding::BranchBase { .. })
        };
        self.run_separately().iter().any(looks)
    }

    /// Runs the search and returns its findings, without adding them to `self.findings`.
    fn run_separately(&mut self) -> Vec<Finding> {
        let known = self.findings.len();
        self.run();
        self.findings.split_off(known)
    }

    /// Follows the pending address. The search takes both ways at every branch, so it may find a scan on a
    /// path that a tag rules out. It is then repeated without the impossible edge.
    fn run(&mut self) {
        let Some(&first) = self.pending.last() else { return };
        self.refuted.clear();
        for round in 1..=REFUTATIONS {
            let refuted = self.refuted.len();
            self.search();
            for scan in std::mem::take(&mut self.scans) {
                self.replay_scan(scan, refuted, round == REFUTATIONS);
            }
            if self.refuted.len() == refuted {
                return;
            }
            self.pending.push(first);
        }
    }

    /// Replays the path to a scan, and either records the scan or refutes an edge of the path. The search
    /// that found the scan had already avoided the first `avoided` refuted edges.
    fn replay_scan(&mut self, Scan { tracked, length }: Scan, avoided: usize, is_last_round: bool) {
        let (addr, hops) = (tracked.addr, self.paths.hops(tracked.path));
        // The verifier ignores tags. It treats a load that directly follows the address as a read of the
        // first word, so that word must be protected in any case.
        if tracked.source == Source::Instruction && self.is_in_own_function(tracked) {
            self.findings.push(Finding::Read { addr, size: 1 });
        }
        match Replay::run(self.sources, self.joins, self.record, self.paths.origin, &hops, tracked.pos) {
            // The search could not avoid this edge, so it comes before the address is loaded and no path is left.
            Err(edge) if self.refuted[..avoided].contains(&edge) => {}
            Err(edge) if !is_last_round => self.refuted.push(edge),
            Ok(replay) if let Some(size @ ..=FEW_WORDS) = length.and_then(|reg| replay.number(reg)) => {
                self.findings.extend([Finding::Read { addr, size }, Finding::PartlyRead(addr)]);
            }
            _ => self.findings.push(Finding::Scanned(addr)),
        }
    }

    fn search(&mut self) {
        let (mut own_fuel, mut callee_fuel) = (OWN_LIMIT, CALLEE_LIMIT);
        self.seen.clear();
        self.readers.clear();
        while let Some(tracked) = self.pending.pop() {
            // Only these searches can find new entries, so they get the larger budget.
            let finds_entries = tracked.form == Form::Page || self.is_in_own_function(tracked);
            self.follow(tracked, if finds_entries { &mut own_fuel } else { &mut callee_fuel });
        }
    }

    /// Follows one straight line of code as far as the next use of the register, and queues the paths that leave it.
    fn follow(&mut self, mut tracked: Tracked, fuel: &mut usize) {
        while let Some(pos) = self.next_of_interest(tracked, fuel) {
            tracked.pos = pos;
            let word = self.code.word(pos);
            let (effects, flow) = (Effects::of(word), Flow::of(word));
            let next = if effects.writes.contains(tracked.reg) { None } else { self.pass(tracked, flow) };
            if effects.reads.contains(tracked.reg) && effects != Effects::UNKNOWN {
                next.into_iter().for_each(|next| self.continue_after(next));
                return self.note_use(tracked, word, effects.writes, flow);
            }
            match next {
                Some(next) if !self.code.is_bound(pos + 1) => tracked = Tracked { pos: pos + 1, ..next },
                _ => return,
            }
        }
        if *fuel == 0 {
            self.note_limit(tracked);
        }
    }

    fn is_in_own_function(&self, tracked: Tracked) -> bool {
        self.own_function.contains(&tracked.pos)
    }

    fn note_limit(&mut self, tracked: Tracked) {
        self.findings.push(Finding::LimitReached { addr: tracked.addr, is_page: tracked.form == Form::Page });
    }

    /// Skips to the next instruction that branches or may use the register. `None` if the path ends first.
    fn next_of_interest(
        &mut self,
        Tracked { mut pos, reg, form, has_thrown, .. }: Tracked,
        fuel: &mut usize,
    ) -> Option<Pos> {
        let kind = [Form::Page, Form::Exact, Form::Derived].iter().position(|&plain| plain == form).unwrap_or(3) as u64;
        loop {
            *fuel = fuel.checked_sub(1)?;
            if self.joins.get(pos)
                && !self.seen.insert((pos as u64) << 8 | u64::from(has_thrown) << 7 | u64::from(reg.0) << 2 | kind)
            {
                return None;
            } else if !ignores_register(self.code.word(pos), reg) {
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

    /// Records that an address is built, and follows it, if it is an address of code.
    fn take(&mut self, tracked: Tracked) {
        if self.touches_code(tracked.addr) {
            self.note(tracked, Finding::Taken(tracked.addr));
            self.continue_after(tracked);
        }
    }

    /// Queues the next instruction, unless the function ends here. A path that runs off the end of a
    /// function has just passed a call that never returns.
    fn continue_after(&mut self, tracked: Tracked) {
        if !self.code.is_bound(tracked.pos + 1) {
            self.pending.push(Tracked { pos: tracked.pos + 1, ..tracked });
        }
    }

    /// Queues the targets of an instruction that leaves the register intact. Returns what is known after the
    /// instruction, if the path goes on with the next one.
    #[inline]
    fn pass(&mut self, tracked: Tracked, flow: Flow) -> Option<Tracked> {
        let is_call = matches!(flow, Flow::Call(_) | Flow::CallTo(_));
        let is_callee_saved = tracked.reg.0 >= 19;
        let taken_on_error = self.swift_error_test(tracked, flow);
        if let Flow::Jump(distance) | Flow::Branch(distance) | Flow::Call(distance) = flow
            && let Some(pos) = self.code.target(tracked.pos, distance)
        {
            let depth = tracked.depth + u8::from(self.code.is_bound(pos));
            let limit = if TEMPORARIES.contains(tracked.reg) { SCRATCH_DEPTH.max(tracked.depth) } else { DEPTH };
            if depth <= limit && !(is_call && is_callee_saved) && !self.is_refuted(tracked, true) {
                let call = if is_call { tracked.pos } else { tracked.call };
                let path = self.paths.extend(tracked.path, Hop::branch(tracked.pos, pos, call));
                let has_thrown = !is_call && tracked.has_thrown || taken_on_error == Some(true);
                self.pending.push(Tracked { pos, depth, call, has_thrown, path, ..tracked });
            } else if depth > limit && ARGUMENTS.contains(tracked.reg) && tracked.form == Form::Exact {
                self.note_limit(tracked);
            }
        }
        if let Flow::Jump(distance) | Flow::Call(distance) = flow
            && self.code.target(tracked.pos, distance).is_none()
            && let behaviour = self.imports.behind(self.code.addr_of(tracked.pos).offset(distance))
            && behaviour.scans.contains(tracked.reg)
            && !matches!(tracked.form, Form::InStructure(_))
        {
            if behaviour.hashes {
                self.note_sequential_read(tracked, true)
            } else {
                self.note_import_read(tracked, behaviour)
            }
        }
        if flow == Flow::Return && tracked.call != 0 && !tracked.has_thrown {
            let path = self.paths.extend(tracked.path, Hop::branch(tracked.pos, tracked.call + 1, 0));
            self.continue_after(Tracked { pos: tracked.call, call: 0, path, ..tracked });
        }
        let goes_on = flow.falls_through()
            && !self.is_refuted(tracked, false)
            && (!is_call || is_callee_saved && !self.is_last_call(tracked.pos));
        goes_on.then_some(Tracked { has_thrown: tracked.has_thrown || taken_on_error == Some(false), ..tracked })
    }

    /// If this branch in a callee tests for a Swift error, returns whether it is taken when there is an error.
    fn swift_error_test(&self, tracked: Tracked, flow: Flow) -> Option<bool> {
        let is_in_callee = matches!(flow, Flow::Branch(_)) && tracked.call != 0;
        match is_in_callee.then(|| Test::of_branch(self.code.word(tracked.pos)))? {
            Test::Bits { reg: SWIFT_ERROR, mask: u64::MAX, if_any_set } if has_swift(self.sources.image) => {
                Some(if_any_set)
            }
            _ => None,
        }
    }

    fn is_refuted(&self, tracked: Tracked, is_taken: bool) -> bool {
        self.refuted.contains(&Edge { branch: tracked.pos, is_taken, call: tracked.call })
    }

    /// Whether the call at `pos` seems never to return, as a panic or a throw does.
    fn is_last_call(&self, pos: Pos) -> bool {
        const SMALL: usize = 64;
        let Flow::Call(distance) = Flow::of(self.code.word(pos)) else { return false };
        let callee = self.code.target(pos, distance).map(|entry| self.code.function_around(entry));
        let may_return = |pos| matches!(Flow::of(self.code.word(pos)), Flow::Return | Flow::Jump(_) | Flow::JumpTo(_));
        match callee {
            Some(mut callee) => callee.len() <= SMALL && !callee.any(may_return),
            None => self.imports.behind(self.code.addr_of(pos).offset(distance)).never_returns,
        }
    }

    /// Records that bytes are read in sequence. `sure` says that the first byte read is at the tracked
    /// address itself.
    fn note_sequential_read(&mut self, tracked: Tracked, sure: bool) {
        match tracked.addr {
            addr if !self.touches_code(addr) => self.findings.push(Finding::ScannedFromHeader { addr, sure }),
            addr if tracked.source == Source::Variable => self.findings.push(Finding::PerhapsScanned(addr)),
            _ => self.note_scan(tracked, None),
        }
    }

    /// Records a read by an import. Reading a string is no checksum: it stops at the first zero byte, and
    /// code has one every few words.
    fn note_import_read(&mut self, tracked: Tracked, behaviour: Behaviour) {
        match behaviour.reads_string {
            true => self.note(tracked, Finding::PartlyRead(tracked.addr)),
            false => self.note_scan(tracked, behaviour.length),
        }
    }

    /// Records a read of unknown length. Only one from a function's start may be a checksum, and is worth
    /// replaying.
    fn note_scan(&mut self, tracked: Tracked, length: Option<Reg>) {
        let is_start = self.code.pos_of(tracked.addr).is_some_and(|pos| self.code.is_bound(pos));
        match is_start && tracked.source >= Source::Memory {
            true => self.scans.push(Scan { tracked, length }),
            false => self.note(tracked, Finding::Scanned(tracked.addr)),
        }
    }

    /// Records a memory access through the tracked register.
    fn note_access(&mut self, tracked: Tracked, word: u32) {
        let Tracked { pos, addr, form, .. } = tracked;
        // A store computes no checksum. It either patches this function, or lies on a path that is never taken.
        if is_plain_store(word) && (form == Form::Derived || extent(word).is_none()) && self.code.pos_of(addr).is_some()
        {
            return self.note(tracked, Finding::PartlyRead(addr));
        }
        // A vectorised loop starts with its pointer some way in, and reads behind it.
        if tracked.root != addr && extent(word).is_none() {
            self.note_scan(Tracked { addr: tracked.root, ..tracked }, None);
        }
        match extent(word) {
            Some(Extent { offset, size }) if form != Form::Derived => {
                self.readers.extend((form == Form::Exact).then_some((pos, addr)));
                self.note(tracked, Finding::Read { addr: addr.offset(offset), size });
                if !matches!(Insn::decode(word, Addr(0)), Insn::Access { .. }) {
                    self.note(tracked, Finding::PartlyRead(addr));
                }
            }
            _ if steps_through_memory(word) => self.note_sequential_read(tracked, form == Form::Exact),
            // The same load has run before with an earlier address, so this is a loop that scans from there.
            _ if let Some(&(_, first)) = self.readers.iter().find(|reader| reader.0 == pos) => {
                self.note_scan(Tracked { addr: first, ..tracked }, None);
                self.note_scan(tracked, None);
            }
            _ => self.note_scan(tracked, None),
        }
    }

    /// Records `finding`, if the source of the address is certain enough for a finding of that kind.
    fn note(&mut self, tracked: Tracked, finding: Finding) {
        let needed = match finding {
            Finding::Stored(_) | Finding::Reached { .. } | Finding::BranchBase { .. } => Source::Instruction,
            Finding::Subtracted { .. } => Source::Variable,
            _ => Source::Memory,
        };
        self.findings.extend((tracked.source >= needed).then_some(finding));
    }

    fn note_use(&mut self, tracked: Tracked, word: u32, writes: RegSet, flow: Flow) {
        let Tracked { pos: at, reg, addr, form, .. } = tracked;
        if let Form::InStructure(distance) = form {
            return self.follow_structure(tracked, distance.into(), word);
        }
        let finding = match Insn::decode(word, Addr(0)) {
            Insn::Add { rd, imm, .. } if form != Form::Derived => {
                let sum = Tracked { reg: rd, addr: addr.offset(imm), form: Form::Derived, ..tracked };
                return match form {
                    Form::Page => self.take(Tracked { form: Form::Exact, root: sum.addr, ..sum }),
                    // `f + 1` is how a function pointer is tested against -1 and 0.
                    _ if imm.abs() < 4 => self.continue_after(Tracked { addr, ..sum }),
                    _ => self.take(sum),
                };
            }
            Insn::Move { rd, .. } => return self.continue_after(Tracked { reg: rd, ..tracked }),
            _ if Effects::memory_base(word) == Some(reg) => return self.note_access(tracked, word),
            _ if Effects::memory_base(word).is_some() && form == Form::Page => return,
            _ if Effects::memory_base(word).is_some() => {
                self.follow_store(tracked, word);
                Finding::Stored(addr)
            }
            _ if matches!(flow, Flow::JumpTo(_) | Flow::CallTo(_) | Flow::Return) => match form {
                Form::Derived => Finding::BranchBase { at, addr },
                _ if flow == Flow::Return => return,
                _ => Finding::Reached { at, addr },
            },
            _ => match Computed::decode(word) {
                Computed::Difference { kept } => Finding::Subtracted { at, addr, kept, is_first: Reg::rn(word) == reg },
                // No address fits in a result of 32 bits.
                _ if !is_64_bit(word) => return,
                computed => {
                    if matches!(computed, Computed::Sum { .. }) && form == Form::Exact {
                        self.note(tracked, Finding::Indexed(addr));
                    }
                    let next = match computed {
                        Computed::Select { rn, rm } => {
                            let condition = (rn != rm).then_some(rn == reg);
                            let hop = Hop { condition, ..Hop::branch(at, at + 1, tracked.call) };
                            Tracked { path: self.paths.extend(tracked.path, hop), ..tracked }
                        }
                        _ => Tracked { form: Form::Derived, ..tracked },
                    };
                    return writes.iter().for_each(|reg| self.continue_after(Tracked { reg, ..next }));
                }
            },
        };
        self.note(tracked, finding);
    }
}

impl Finding {
    pub fn addr(self) -> Addr {
        match self {
            Self::Taken(addr) | Self::Scanned(addr) | Self::Stored(addr) => addr,
            Self::PartlyRead(addr)
            | Self::PerhapsScanned(addr)
            | Self::Indexed(addr)
            | Self::LoadsCodePointer(addr) => addr,
            Self::Read { addr, .. }
            | Self::InlineConstant { addr, .. }
            | Self::LimitReached { addr, .. }
            | Self::ScannedFromHeader { addr, .. }
            | Self::Assigned { addr, .. }
            | Self::Reached { addr, .. }
            | Self::BranchBase { addr, .. }
            | Self::Subtracted { addr, .. } => addr,
        }
    }
}
