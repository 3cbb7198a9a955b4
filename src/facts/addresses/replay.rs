//! Replays one path with the constants that are known on it, to see whether the program can take it.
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
//! The tag travels with the address, as a constant in a register, on the stack or in constant data. A path
//! is refuted only if such constants decide one of its branches the other way. An instruction that is not
//! understood gives an unknown result, and so refutes nothing.

use std::ops::RangeInclusive;

use super::path::Hop;
use crate::addr::Addr;
use crate::arm64::convention::{ARGUMENTS, CALLER_SAVED, FRAME_POINTER, RESULT_ADDRESS};
use crate::arm64::{
    Condition, Effects, Family, Flags, Flow, Insn, Integer, Pair, Reg, RegSet, Test, Transfer, is_64_bit,
    may_set_flags, width_mask,
};
use crate::facts::Sources;
use crate::graph::Marks;
use crate::read::{Code, Pos};

/// How many instructions before the path's origin are replayed, for the constants that they set.
const PRELUDE: usize = 48;
/// How far a tag may be from the pointer that it describes.
const RECORD_SIZE: u64 = 256;
/// The greatest distance between two `csel`s that are taken to test the same flags.
const SELECT_WINDOW: usize = 8;
/// The largest function that is searched for loops. A path through a larger one is never refuted.
const FUNCTION_LIMIT: usize = 1 << 15;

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
    /// The values of `x0` to `x30`, and then `sp`.
    regs: [Option<Value>; 32],
    slots: Vec<Slot>,
    flags: Option<Flags>,
    /// The loops that the path has entered.
    loops: Vec<RangeInclusive<Pos>>,
}

impl<'a> Replay<'a> {
    /// Replays from a little before `origin` up to `end`. The error is the first edge that cannot be taken.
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
        (replay.regs[31], replay.regs[FRAME_POINTER.index()]) = (Some(Value::Stack(0)), Some(Value::Stack(1 << 32)));
        let (mut start, mut all_hops) = prelude(code, joins, origin);
        all_hops.extend(hops);
        let hops = &all_hops[..];
        let (mut call, mut function, mut loops) = (0, 0..0, Vec::new());
        // The undecided branches whose other side has not yet rejoined the path. Each range runs from the
        // branch to where the two sides would meet.
        let mut forks: Vec<RangeInclusive<Pos>> = Vec::new();
        let mut has_passed_origin = false;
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
                    // The other side of a branch that rejoins here may have set a different tag.
                    let has_met =
                        |fork: &mut RangeInclusive<Pos>| function.contains(fork.start()) && pos >= *fork.end();
                    let met: Vec<_> = forks.extract_if(.., has_met).collect();
                    met.into_iter().for_each(|fork| replay.forget_writes(*fork.start()..=pos - 1));
                }
                has_passed_origin |= pos == origin;
                let (word, leaves) = (code.word(pos), hop.is_some_and(|hop| hop.from == pos));
                match Flow::of(word) {
                    Flow::Branch(_) if replay.takes_branch(word) == Some(!leaves) => {
                        return Err(Edge { branch: pos, is_taken: leaves, call });
                    }
                    Flow::Branch(distance @ 1..) if replay.takes_branch(word).is_none() => {
                        forks.extend(
                            has_passed_origin.then_some(pos..=pos + distance as usize / 4 + usize::from(leaves)),
                        );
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

    /// The value of `reg` as an operand, where register 31 is `xzr`.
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

    /// Forgets what a loop writes, because one pass through its body stands for every iteration.
    fn enter_loop(&mut self, body: &RangeInclusive<Pos>) {
        if !self.loops.contains(body) {
            self.loops.push(body.clone());
            self.forget_writes(body.clone());
        }
    }

    /// Forgets the registers and slots that `instructions` write, except pointers into the record that the
    /// address was loaded from.
    fn forget_writes(&mut self, instructions: RangeInclusive<Pos>) {
        let record = self.record;
        let is_on_record = |value| match (value, record) {
            (Value::Address(addr), Some(record)) => (addr - record).unsigned_abs() < RECORD_SIZE,
            _ => false,
        };
        let mut written = RegSet::NONE;
        for word in instructions.map(|pos| self.sources.code.word(pos)) {
            written |= Effects::of(word).clobbers;
            if let Some(Store { base, offset, size }) = stored_range(word)
                && let Some(Value::Stack(at)) = self.place(base, offset)
            {
                self.slots.retain(|slot| !slot.overlaps(at, size) || is_on_record(slot.value));
            }
        }
        for reg in written.iter() {
            self.regs[reg.index()].take_if(|value| !is_on_record(*value) && !matches!(value, Value::Stack(_)));
        }
    }

    /// Forgets what a call may change. A callee that is given any address on the stack may overwrite any slot.
    fn pass_call(&mut self) {
        if ARGUMENTS.with(RESULT_ADDRESS).iter().any(|reg| matches!(self.regs[reg.index()], Some(Value::Stack(_)))) {
            self.slots.clear();
        }
        CALLER_SAVED.iter().for_each(|reg| self.regs[reg.index()] = None);
        self.flags = None;
    }

    fn takes_branch(&self, word: u32) -> Option<bool> {
        Some(match Test::of_branch(word) {
            Test::Flags(condition) => condition.holds(self.flags?),
            Test::Bits { reg, mask: u64::MAX, if_any_set } if matches!(self.operand(reg), Some(Value::Address(_))) => {
                if_any_set
            }
            Test::Bits { reg, mask, if_any_set } => (self.number(reg)? & mask != 0) == if_any_set,
        })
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
            _ => results.push(match Integer::decode(word) {
                Integer::Select { increments } => (Reg::rd(word), self.select(word, increments, pos, hops)),
                operation => (Reg::rd(word), self.compute(word, operation).map(Value::Number)),
            }),
        }
        let clobbers = Effects::of(word).clobbers;
        clobbers.iter().for_each(|reg| self.regs[reg.index()] = None);
        for (reg, value) in results.into_iter().filter(|&(reg, _)| clobbers.contains(reg)) {
            self.regs[reg.index()] = value;
        }
    }

    /// Performs a store, or returns the values that a load leaves in its registers.
    fn access(&mut self, word: u32) -> Vec<(Reg, Option<Value>)> {
        let (fields, is_load, base, size) = match (Insn::decode(word, Addr(0)), Transfer::decode(word)) {
            (_, Some(transfer)) => (transfer.fields().collect(), transfer.is_load, transfer.base, 8),
            (Insn::Access { op, rt, rn, offset }, _) if !op.is_vector() && !op.is_signed() => {
                (vec![(rt, offset)], op.is_load(), rn, 1 << op.scale())
            }
            _ => (Vec::new(), false, Reg::rn(word), 0),
        };
        if let Some(Store { base, offset, size }) = stored_range(word)
            && let Some(Value::Stack(at)) = self.place(base, offset)
        {
            self.slots.retain(|slot| !slot.overlaps(at, size));
        }
        // A prologue or an epilogue moves `sp` by a pair's writeback.
        if let Some(pair) = Pair::decode(word).filter(|pair| pair.writes_back() && base == Reg::SP_OR_ZR) {
            self.regs[31] = self.place(base, pair.offset);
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

    /// The result of a `csel`. A tag and its value are often chosen by two `csel`s on the same flags, and
    /// then the one that passed the address on shows which way this one goes.
    fn select(&self, word: u32, increments: bool, pos: Pos, hops: &[Hop]) -> Option<Value> {
        let (code, condition) = (self.sources.code, Condition::of(word));
        let implied = |hop: &Hop| {
            let (holds, other) = (hop.condition?, Condition::of(code.word(hop.from)));
            let mut between = pos.min(hop.from)..pos.max(hop.from);
            let has_same_flags = between.len() <= SELECT_WINDOW && between.all(|pos| !may_set_flags(code.word(pos)));
            (has_same_flags && [other, other.opposite()].contains(&condition)).then_some(holds == (other == condition))
        };
        let is_first = self.flags.map(|flags| condition.holds(flags)).or_else(|| hops.iter().find_map(implied))?;
        let increment = u64::from(!is_first && increments);
        match self.operand(if is_first { Reg::rn(word) } else { Reg::rm(word) })? {
            Value::Number(number) => Some(Value::Number(number.wrapping_add(increment) & width_mask(word))),
            value => (increment == 0 && is_64_bit(word)).then_some(value),
        }
    }

    /// The result of the integer instructions that set and test tags. It updates the flags too.
    fn compute(&mut self, word: u32, operation: Integer) -> Option<u64> {
        let (mask, old_flags) = (width_mask(word), self.flags);
        self.flags = old_flags.filter(|_| !may_set_flags(word));
        let [old, first, second] = [Reg::rd(word), Reg::rn(word), Reg::rm(word)].map(|reg| self.number(reg));
        let subtrahend = match operation {
            Integer::Constant(number) => return Some(number & mask),
            Integer::Insert { kept, number } => return Some((old? & kept | number) & mask),
            Integer::Or => return Some((first? | second?) & mask),
            Integer::And(bits) => {
                let result = first? & bits & mask;
                if may_set_flags(word) {
                    self.flags = Some(Flags::of_result(result, mask));
                }
                return Some(result);
            }
            Integer::Add(number) => return Some(first?.wrapping_add(number) & mask),
            Integer::Subtract(number) => number.or(second)?,
            Integer::CompareIf { number, .. } if Condition::of(word).holds(old_flags?) => number.or(second)?,
            Integer::CompareIf { otherwise, .. } => {
                self.flags = Some(otherwise);
                return None;
            }
            Integer::Select { .. } | Integer::Other => return None,
        };
        let (left, right) = (first? & mask, subtrahend & mask);
        if may_set_flags(word) {
            self.flags = Some(Flags::of_difference(left, right, mask));
        }
        Some(left.wrapping_sub(right) & mask)
    }
}

impl Slot {
    fn overlaps(&self, offset: i64, size: i64) -> bool {
        offset < self.offset + self.size && self.offset < offset + size
    }
}

/// Extends the path backwards from `origin` for as long as there is only one way in. Returns the new start,
/// and the branches between there and `origin`.
fn prelude(code: &Code<'_>, joins: &Marks, origin: Pos) -> (Pos, Vec<Hop>) {
    let (function, mut start, mut hops) = (code.function_around(origin), origin, Vec::new());
    for _ in 0..PRELUDE {
        if start == function.start || function.len() > FUNCTION_LIMIT {
            break;
        }
        let mut branches = Vec::new();
        if joins.get(start) {
            code.for_each(function.clone(), Family::DIRECT_BRANCH, |pos, word| {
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

/// The loops of `function`, each as the range from a backward branch's target to that branch.
fn loops_in(code: &Code<'_>, function: std::ops::Range<Pos>) -> Vec<RangeInclusive<Pos>> {
    let mut loops = Vec::new();
    code.for_each(function.clone(), Family::DIRECT_BRANCH, |pos, word| {
        let head = code.target(pos, Flow::distance(word)).filter(|head| (function.start..=pos).contains(head));
        loops.extend(head.map(|head| head..=pos));
    });
    loops
}

/// `size` bytes at `offset` from the register `base`.
struct Store {
    base: Reg,
    offset: i64,
    size: i64,
}

/// The memory that `word` may store to. An access of an unknown form may reach anywhere in a frame.
fn stored_range(word: u32) -> Option<Store> {
    const FRAME_SIZE: i64 = 1 << 24;
    let base = Effects::memory_base(word)?;
    match Insn::decode(word, Addr(0)) {
        Insn::Access { op, offset, .. } => (!op.is_load()).then_some(Store { base, offset, size: 1 << op.scale() }),
        _ => match Pair::decode(word) {
            Some(pair) => (!pair.is_load).then_some(Store { base, offset: pair.first_offset(), size: pair.size }),
            None => Some(Store { base, offset: -FRAME_SIZE, size: 2 * FRAME_SIZE }),
        },
    }
}
