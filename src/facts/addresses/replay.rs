//! Runs one path with the constants that it is given, to see whether the program can take it.
//!
//! A tagged union, a Rust enum or an argument of `setopt` holds a function's address under one tag
//! and a pointer to data under another. The tracer takes both ways at each branch, and so finds the
//! function's address in the code that reads data:
//!
//! ```text
//! mov  w0, #CALLBACK        _setopt:
//! adr  x1, _handler             cmp  w0, #CALLBACK
//! bl   _setopt                  b.eq Lcallback       ; taken, whenever x1 is _handler
//!                               mov  x0, x1
//!                               bl   _strlen
//! ```
//!
//! The tag travels with the address, as a constant in a register, on the stack or in constant data.
//! Only a branch that such constants decide refutes a path. What is not understood is unknown, and
//! leaves the path standing.

use std::ops::RangeInclusive;

use super::Transfer;
use super::trail::Hop;
use crate::addr::Addr;
use crate::arm64::{Effects, Flow, Insn, Reg, RegSet};
use crate::facts::Sources;
use crate::facts::marks::Marks;
use crate::read::{Code, Pos};

/// Instructions run before the path's origin, for the constants that they set.
const PRELUDE: usize = 48;
/// How far a tag may be from the pointer that it describes.
const RECORD_SIZE: u64 = 256;
/// Instructions between two `csel`s that test the same flags.
const SELECT_WINDOW: usize = 8;
/// Instructions searched for loops. A path through a larger function is left standing.
const FUNCTION_LIMIT: usize = 1 << 15;
const SCRATCH: RegSet = RegSet::span(0, 18);

/// One way out of a conditional branch, within one call.
#[derive(Clone, Copy, PartialEq)]
pub struct Edge {
    pub branch: Pos,
    pub is_taken: bool,
    pub call: Pos,
}

#[derive(Clone, Copy, PartialEq)]
enum Value {
    Number(u64),
    Address(Addr),
    /// An address on the stack, counted from an arbitrary origin.
    Stack(i64),
}

#[derive(Clone, Copy)]
struct Slot {
    offset: i64,
    size: i64,
    value: Value,
}

/// What is known at the end of a path.
pub struct Replay<'a> {
    sources: Sources<'a>,
    /// Where the address was loaded from, if it was.
    record: Option<Addr>,
    /// The last is `sp`.
    regs: [Option<Value>; 32],
    slots: Vec<Slot>,
    /// NZCV.
    flags: Option<u32>,
    /// The loops that the path has entered.
    loops: Vec<RangeInclusive<Pos>>,
}

impl<'a> Replay<'a> {
    /// Runs from a little before `origin` up to `end`, or gives the first edge that cannot be taken.
    pub fn run(
        sources: Sources<'a>,
        joins: &Marks,
        record: Option<Addr>,
        origin: Pos,
        hops: &[Hop],
        end: Pos,
    ) -> Result<Self, Edge> {
        let code = sources.code;
        let mut replay = Self { sources, record, regs: [None; 32], slots: Vec::new(), flags: None, loops: Vec::new() };
        (replay.regs[31], replay.regs[29]) = (Some(Value::Stack(0)), Some(Value::Stack(1 << 32)));
        let (mut start, mut all_hops) = prelude(code, joins, origin);
        all_hops.extend(hops);
        let hops = &all_hops[..];
        let (mut call, mut function, mut loops) = (0, 0..0, Vec::new());
        // The undecided branches whose other way has not yet met the path again, each with where it would.
        let mut forks: Vec<RangeInclusive<Pos>> = Vec::new();
        let mut has_set_out = false;
        for index in 0..=hops.len() {
            let hop = hops.get(index);
            for pos in start..hop.map_or(end, |hop| hop.from + 1) {
                if !function.contains(&pos) {
                    function = code.function_around(pos);
                    if function.len() > FUNCTION_LIMIT {
                        return Ok(Self { regs: [None; 32], ..replay });
                    }
                    loops = loops_in(code, function.clone());
                }
                loops.iter().filter(|body| body.contains(&pos)).for_each(|body| replay.enter_loop(body));
                if joins.get(pos) {
                    // Another way here may have set another tag.
                    let has_met =
                        |fork: &mut RangeInclusive<Pos>| function.contains(fork.start()) && pos >= *fork.end();
                    let met: Vec<_> = forks.extract_if(.., has_met).collect();
                    met.into_iter().for_each(|fork| replay.forget_writes(*fork.start()..=pos - 1));
                }
                has_set_out |= pos == origin;
                let (word, leaves) = (code.word(pos), hop.is_some_and(|hop| hop.from == pos));
                match Flow::of(word) {
                    Flow::Branch(_) if replay.takes_branch(word) == Some(!leaves) => {
                        return Err(Edge { branch: pos, is_taken: leaves, call });
                    }
                    Flow::Branch(distance @ 1..) if replay.takes_branch(word).is_none() => {
                        forks.extend(has_set_out.then_some(pos..=pos + distance as usize / 4 + usize::from(leaves)));
                    }
                    Flow::Call(_) | Flow::CallTo(_) if !leaves => replay.pass_call(),
                    Flow::Next => replay.execute(word, pos, hops),
                    _ => {}
                }
            }
            (start, call) = hop.map_or((start, call), |hop| (hop.to, hop.call));
        }
        Ok(replay)
    }

    pub fn number(&self, reg: Reg) -> Option<u64> {
        if let Some(Value::Number(number)) = self.operand(reg) { Some(number) } else { None }
    }

    /// Register 31 is `xzr` here.
    fn operand(&self, reg: Reg) -> Option<Value> {
        if reg == Reg::SP_OR_ZR { Some(Value::Number(0)) } else { self.regs[reg.index()] }
    }

    fn place(&self, base: Reg, offset: i64) -> Option<Value> {
        Some(match self.regs[base.index()]? {
            Value::Number(number) => Value::Number(number.wrapping_add_signed(offset)),
            Value::Address(addr) => Value::Address(addr.offset(offset)),
            Value::Stack(at) => Value::Stack(at + offset),
        })
    }

    /// The path stands for every round of a loop, so what the loop changes is unknown.
    fn enter_loop(&mut self, body: &RangeInclusive<Pos>) {
        if !self.loops.contains(body) {
            self.loops.push(body.clone());
            self.forget_writes(body.clone());
        }
    }

    /// Forgets what some instructions write, but for a pointer to the record that the address comes from.
    fn forget_writes(&mut self, instructions: RangeInclusive<Pos>) {
        let record = self.record;
        let is_on_record = |value| match (value, record) {
            (Value::Address(addr), Some(record)) => (addr - record).unsigned_abs() < RECORD_SIZE,
            _ => false,
        };
        let mut written = RegSet::NONE;
        for word in instructions.map(|pos| self.sources.code.word(pos)) {
            written |= Effects::of(word).clobbers;
            if let Some((base, offset, size)) = stored_range(word)
                && let Some(Value::Stack(at)) = self.place(base, offset)
            {
                self.slots.retain(|slot| !slot.overlaps(at, size) || is_on_record(slot.value));
            }
        }
        for reg in written.iter() {
            self.regs[reg.index()].take_if(|value| !is_on_record(*value) && !matches!(value, Value::Stack(_)));
        }
    }

    /// A callee that is given the address of anything on the stack may write there.
    fn pass_call(&mut self) {
        if self.regs[..=8].iter().any(|value| matches!(value, Some(Value::Stack(_)))) {
            self.slots.clear();
        }
        SCRATCH.iter().for_each(|reg| self.regs[reg.index()] = None);
        self.flags = None;
    }

    fn takes_branch(&self, word: u32) -> Option<bool> {
        let (if_set, tested) = (word >> 24 & 1 == 1, || self.number(Reg::at(word, 0)));
        match word >> 24 & 0x7e {
            0x54 => Some(holds(word & 15, self.flags?)),                 // b.cond
            0x34 => Some((tested()? & width_mask(word) != 0) == if_set), // cbz, cbnz
            _ => Some((tested()? >> (word >> 31 << 5 | word >> 19 & 31) & 1 == 1) == if_set), // tbz, tbnz
        }
    }

    fn execute(&mut self, word: u32, pos: Pos, hops: &[Hop]) {
        let mut results = Vec::new();
        match Insn::decode(word, self.sources.code.addr_of(pos)) {
            Insn::Adr { rd, target } | Insn::Adrp { rd, page: target } => {
                results.push((rd, Some(Value::Address(target))))
            }
            Insn::Add { rd: Reg::SP_OR_ZR, rn, imm } => self.regs[31] = self.place(rn, imm),
            Insn::Add { rd, rn, imm } => results.push((rd, self.place(rn, imm))),
            Insn::Move { rd, rm } => results.push((rd, self.operand(rm))),
            _ if Effects::memory_base(word).is_some() => results = self.access(word),
            // csel, csinc
            _ if word & 0x7fe0_0800 == 0x1a80_0000 => results.push((Reg::at(word, 0), self.select(word, pos, hops))),
            _ => results.push((Reg::at(word, 0), self.compute(word).map(Value::Number))),
        }
        let clobbers = Effects::of(word).clobbers;
        clobbers.iter().for_each(|reg| self.regs[reg.index()] = None);
        for (reg, value) in results.into_iter().filter(|&(reg, _)| clobbers.contains(reg)) {
            self.regs[reg.index()] = value;
        }
    }

    /// Makes a store, or gives what a load leaves in its registers.
    fn access(&mut self, word: u32) -> Vec<(Reg, Option<Value>)> {
        let (fields, is_load, base, size) = match (Insn::decode(word, Addr(0)), Transfer::decode(word)) {
            (_, Some(transfer)) => (transfer.fields().collect(), transfer.is_load, transfer.base, 8),
            (Insn::Access { op, rt, rn, offset }, _) if !op.is_vector() && !op.is_signed() => {
                (vec![(rt, offset)], op.is_load(), rn, 1 << op.scale())
            }
            _ => (Vec::new(), false, Reg::at(word, 5), 0),
        };
        if let Some((base, offset, size)) = stored_range(word)
            && let Some(Value::Stack(at)) = self.place(base, offset)
        {
            self.slots.retain(|slot| !slot.overlaps(at, size));
        }
        // A prologue or an epilogue moves `sp` by a pair's writeback.
        if word & 0x3a80_0000 == 0x2880_0000 && base == Reg::SP_OR_ZR {
            self.regs[31] = self.place(base, pair_extent(word).0);
        }
        let mut results = Vec::new();
        for (reg, offset) in fields {
            match (self.place(base, offset), self.operand(reg)) {
                (place, _) if is_load => results.push((reg, place.and_then(|place| self.load(place, size)))),
                (Some(Value::Stack(offset)), Some(value)) => self.slots.push(Slot { offset, size, value }),
                _ => {}
            }
        }
        results
    }

    fn load(&self, place: Value, size: i64) -> Option<Value> {
        let Sources { image, fixups, .. } = self.sources;
        let narrow = |number: u64| Some(Value::Number(number & u64::MAX >> (64 - 8 * size)));
        match place {
            Value::Stack(at) => {
                let slot = self.slots.iter().find(|slot| slot.offset <= at && at + size <= slot.offset + slot.size)?;
                match slot.value {
                    Value::Number(number) => narrow(number >> (8 * (at - slot.offset))),
                    value => (size == 8).then_some(value),
                }
            }
            Value::Address(addr) => {
                image.section_at(addr).filter(|section| section.name == b"__const")?;
                let word = Addr(addr.0 & !7);
                match (fixups.rebase_at(word), fixups.binds_at(word)) {
                    (Some(rebase), []) => (size == 8).then_some(Value::Address(rebase.target)),
                    (None, []) => {
                        let bytes = image.bytes_from(addr)?.get(..size as usize)?;
                        narrow(bytes.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte)))
                    }
                    _ => None,
                }
            }
            Value::Number(_) => None,
        }
    }

    /// Where a tag and its value are chosen together, the `csel` that passed the address on tells the condition.
    fn select(&self, word: u32, pos: Pos, hops: &[Hop]) -> Option<Value> {
        let (code, condition) = (self.sources.code, word >> 12 & 15);
        let implied = |hop: &Hop| {
            let (holds, other) = (hop.condition?, code.word(hop.from) >> 12 & 15);
            let mut between = pos.min(hop.from)..pos.max(hop.from);
            let has_same_flags = between.len() <= SELECT_WINDOW && between.all(|pos| !may_set_flags(code.word(pos)));
            (has_same_flags && other >> 1 == condition >> 1).then_some(holds == (other == condition))
        };
        let is_first = self.flags.map(|flags| holds(condition, flags)).or_else(|| hops.iter().find_map(implied))?;
        let increment = u64::from(!is_first && word >> 10 & 1 == 1);
        match self.operand(Reg::at(word, if is_first { 5 } else { 16 }))? {
            Value::Number(number) => Some(Value::Number(number.wrapping_add(increment) & width_mask(word))),
            value => (increment == 0 && word >> 31 == 1).then_some(value),
        }
    }

    /// The result of the integer instructions that set and test tags. It updates the flags too.
    fn compute(&mut self, word: u32) -> Option<u64> {
        let (mask, old_flags) = (width_mask(word), self.flags);
        self.flags = old_flags.filter(|_| !may_set_flags(word));
        let [first, second] = [5, 16].map(|low| self.number(Reg::at(word, low)));
        let (half, shift) = (u64::from(word >> 5 & 0xffff), 16 * (word >> 21 & 3));
        let immediate = u64::from(word >> 10 & 0xfff) << (12 * (word >> 22 & 1));
        let subtrahend = match word & 0x7fff_ffff {
            word if word >> 23 == 0xa5 => return Some(half << shift & mask), // movz
            word if word >> 23 == 0x25 => return Some(!(half << shift) & mask), // movn
            word if word >> 23 == 0xe5 => {
                return Some((self.number(Reg::at(word, 0))? & !(0xffff << shift) | half << shift) & mask); // movk
            }
            word if word & 0x7fe0_fc00 == 0x2a00_0000 => return Some((first? | second?) & mask), // orr, mov
            word if matches!(word >> 23, 0x24 | 0xe4) => {
                // and, tst
                let result = first? & bit_mask(word)? & mask;
                if may_set_flags(word) {
                    self.flags = Some(u32::from(result > mask >> 1) << 3 | u32::from(result == 0) << 2);
                }
                return Some(result);
            }
            word if word >> 23 == 0x22 && Reg::at(word, 5) != Reg::SP_OR_ZR => {
                return Some(first?.wrapping_add(immediate) & mask); // add
            }
            word if matches!(word >> 23, 0xa2 | 0xe2) && Reg::at(word, 5) != Reg::SP_OR_ZR => immediate, // sub, cmp
            word if word & 0x5fe0_fc00 == 0x4b00_0000 => second?,                                        // sub, cmp
            word if word & 0x7fe0_0410 == 0x7a40_0000 => {
                // ccmp
                if !holds(word >> 12 & 15, old_flags?) {
                    self.flags = Some(word & 15);
                    return None;
                }
                if word >> 11 & 1 == 1 { u64::from(word >> 16 & 31) } else { second? }
            }
            _ => return None,
        };
        let (left, right) = (first? & mask, subtrahend & mask);
        let result = left.wrapping_sub(right) & mask;
        if may_set_flags(word) {
            let is_negative = |number: u64| number > mask >> 1;
            let flags =
                [is_negative(result), result == 0, left >= right, is_negative((left ^ right) & (left ^ result))];
            self.flags = Some(flags.into_iter().fold(0, |flags, flag| flags << 1 | u32::from(flag)));
        }
        Some(result)
    }
}

impl Slot {
    fn overlaps(&self, offset: i64, size: i64) -> bool {
        offset < self.offset + self.size && self.offset < offset + size
    }
}

/// The start and the branches of the only way to `origin`, as far back as there is just one.
fn prelude(code: &Code<'_>, joins: &Marks, origin: Pos) -> (Pos, Vec<Hop>) {
    let (function, mut start, mut hops) = (code.function_around(origin), origin, Vec::new());
    for _ in 0..PRELUDE {
        if start == function.start || function.len() > FUNCTION_LIMIT {
            break;
        }
        let mut branches = Vec::new();
        if joins.get(start) {
            code.for_each(function.clone(), Flow::is_direct_branch, |pos, word| {
                branches.extend((code.target(pos, Flow::distance(word)) == Some(start)).then_some(pos));
            });
        }
        match (Flow::of(code.word(start - 1)).falls_through(), &branches[..]) {
            (true, []) => start -= 1,
            (false, &[branch]) => {
                hops.insert(0, Hop::branch(branch, start, 0));
                start = branch;
            }
            _ => break,
        }
    }
    (start, hops)
}

/// From the target of each backward branch to the branch.
fn loops_in(code: &Code<'_>, function: std::ops::Range<Pos>) -> Vec<RangeInclusive<Pos>> {
    let mut loops = Vec::new();
    code.for_each(function.clone(), Flow::is_direct_branch, |pos, word| {
        let head = code.target(pos, Flow::distance(word)).filter(|head| (function.start..=pos).contains(head));
        loops.extend(head.map(|head| head..=pos));
    });
    loops
}

/// The offset and the size of what an `ldp` or `stp` moves.
pub fn pair_extent(word: u32) -> (i64, i64) {
    let scale = if word >> 26 & 1 == 1 { 2 + (word >> 30) } else { 2 + (word >> 31) };
    (i64::from((word << 10) as i32 >> 25) << scale, 2 << scale)
}

/// The base, offset and size of what `word` may store. An access of another form may reach anywhere in a frame.
fn stored_range(word: u32) -> Option<(Reg, i64, i64)> {
    const FRAME_SIZE: i64 = 1 << 24;
    let base = Effects::memory_base(word)?;
    match Insn::decode(word, Addr(0)) {
        Insn::Access { op, offset, .. } => (!op.is_load()).then_some((base, offset, 1 << op.scale())),
        _ if word & 0x3a00_0000 == 0x2800_0000 => {
            let ((offset, size), is_post_indexed) = (pair_extent(word), word >> 23 & 3 == 1);
            (word >> 22 & 1 == 0).then_some((base, if is_post_indexed { 0 } else { offset }, size))
        }
        _ => Some((base, -FRAME_SIZE, 2 * FRAME_SIZE)),
    }
}

/// False only for the groups of instructions that never do.
fn may_set_flags(word: u32) -> bool {
    let is_arithmetic = word & 0x1f00_0000 == 0x1100_0000 || word & 0x1f00_0000 == 0x0b00_0000;
    let is_logical = word & 0x1f80_0000 == 0x1200_0000 || word & 0x1f00_0000 == 0x0a00_0000;
    let is_move_or_select = word & 0x1f80_0000 == 0x1280_0000 || word & 0x1fe0_0000 == 0x1a80_0000;
    match word >> 29 & 3 {
        operation if is_arithmetic => operation & 1 == 1,
        operation if is_logical => operation == 3,
        _ => !is_move_or_select && !Insn::is_adr_or_adrp(word) && Effects::memory_base(word).is_none(),
    }
}

fn width_mask(word: u32) -> u64 {
    if word >> 31 == 1 { u64::MAX } else { u32::MAX.into() }
}

/// The immediate of a logical instruction, if it is one run of ones in a whole register.
fn bit_mask(word: u32) -> Option<u64> {
    let (rotation, ones) = (word >> 16 & 63, (word >> 10 & 63) + 1);
    match word >> 22 & 1 {
        1 => Some((u64::MAX >> (64 - ones)).rotate_right(rotation)),
        _ => (ones < 32).then(|| (u32::MAX >> (32 - ones)).rotate_right(rotation).into()),
    }
}

/// Whether a condition code holds for NZCV.
fn holds(condition: u32, flags: u32) -> bool {
    let [n, z, c, v] = [8, 4, 2, 1].map(|bit| flags & bit != 0);
    let even = [z, c, n, v, c && !z, n == v, n == v && !z, true][condition as usize >> 1];
    even != (condition & 1 == 1 && condition != 15)
}
