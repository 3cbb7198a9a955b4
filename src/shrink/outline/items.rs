//! The instructions of every function that may be outlined, as one string to search for repeats.

use std::ops::Range;

use super::liveness::live_before_each;
use crate::addr::Addr;
use crate::arm64::{Effects, Flow, Insn, Reg, RegSet};
use crate::remap::Unwind;
use crate::shrink::code::{Link, Op, is_adrp};
use crate::shrink::pieces::Piece;
use crate::shrink::program::Program;

/// The most instructions in one sequence. A longer repeat is outlined in parts.
pub const MAX_LEN: usize = 128;
/// `mov x29, x29`, which the Objective-C runtime looks for after a call.
const AUTORELEASE_MARKER: u32 = 0xaa1d_03fd;
const FRAME_POINTER: Reg = Reg(29);
/// An [`Item::entered_from`] that no sequence spans.
const OUTSIDE: u8 = u8::MAX;

/// Equal for instructions that can share a copy: the word, and above it what the word refers to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Token(u64);

/// What an instruction can be in a sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Inner,
    /// A conditional branch, forward by this many instructions.
    Skip(usize),
    /// The last, which returns.
    Call,
    /// The last, which leaves the function.
    Exit,
}

impl Token {
    /// Whatever no sequence may hold.
    pub const BARRIER: Self = Self(0);
    const ADDRESS: u32 = 1 << 30;
    const BODY: u32 = 2 << 30;
    const SKIP: u32 = 3 << 30;

    fn new(word: u32, referent: u32) -> Self {
        Self(u64::from(referent) << 32 | u64::from(word))
    }

    pub fn word(self) -> u32 {
        self.0 as u32
    }

    pub fn role(self) -> Role {
        match Flow::of(self.word()) {
            Flow::Branch(_) => Role::Skip(((self.0 >> 32) as u32 & !Self::SKIP) as usize),
            Flow::Call(_) | Flow::CallTo(_) => Role::Call,
            Flow::Next => Role::Inner,
            _ => Role::Exit,
        }
    }

    /// The registers that it reads or changes, a call's own use of `x30` aside.
    pub fn registers(self) -> RegSet {
        let effects = Effects::of(self.word());
        if self.role() == Role::Call { effects.reads } else { effects.reads | effects.clobbers }
    }

    /// Whether it has to do with the frame or the return address, which only a tail may.
    pub fn needs_tail(self) -> bool {
        let word = self.word();
        self.registers().contains(Reg::LR) || Effects::of(word).clobbers.contains(FRAME_POINTER) || may_write_sp(word)
    }
}

#[derive(Clone, Copy)]
pub struct Item {
    pub token: Token,
    /// Its old place, counted from the start of `__text`.
    pub offset: u32,
    /// Those of `x0` to `x15` that are dead after it.
    pub spare: u16,
    /// How many items back the earliest branch to it is. A sequence that holds it, other than
    /// first, has to hold that branch too.
    pub entered_from: u8,
    pub link_is_dead_after: bool,
}

/// Which addresses a body can refer to in one instruction, wherever it ends up.
#[derive(Clone, Copy)]
pub struct Reach {
    base: Addr,
    text_end: Addr,
}

impl Reach {
    pub fn new(base: Addr, text_end: Addr) -> Self {
        Self { base, text_end }
    }

    /// Bodies lie between the header and the code, and no distance from the header grows past the old end of `__text`.
    pub fn covers(self, target: Addr) -> bool {
        (0..1 << 20).contains(&(target.max(self.text_end) - self.base))
    }
}

/// The items of one function, ending with a barrier.
pub fn items_of(program: &Program, piece: &Piece, unwind: &Unwind, reach: Reach) -> Vec<Item> {
    let (range, text_start) = (&piece.range, program.code.range().start);
    let ops: Vec<_> = program.code.ops(range).collect();
    if ops.iter().any(|(_, op)| is_exclusive(op.word())) {
        return Vec::new();
    }
    let index_of = |at: Addr| ops.partition_point(|&(place, _)| place < at);
    let mut edges = Vec::new();
    for (from, (_, op)) in ops.iter().enumerate() {
        edges.extend(op.jump_target().filter(|to| range.contains(to)).map(|to| (from, index_of(to))));
    }
    let tables = program.tables_in(range);
    for table in tables {
        let from = index_of(table.dispatch.branch);
        edges.extend(table.targets.iter().map(|&to| (from, index_of(to))));
    }
    edges.sort_unstable();
    edges.dedup();

    let live = live_before_each(&ops, &edges);
    let item = |(&(at, op), after): (&(Addr, Op), &RegSet)| Item {
        token: token(op, range, !tables.is_empty(), reach),
        offset: (at - text_start) as u32,
        spare: !after.bits() as u16,
        entered_from: 0,
        link_is_dead_after: !after.contains(Reg::LR),
    };
    let mut items: Vec<_> = ops.iter().zip(&live[1..]).map(item).collect();
    items.push(Item { token: Token::BARRIER, offset: 0, spare: 0, entered_from: OUTSIDE, link_is_dead_after: false });

    for &(from, to) in &edges {
        let word = ops[from].1.word();
        let skips = matches!(Flow::of(word), Flow::Branch(_)) && from < to && to - from <= MAX_LEN;
        items[from].token = if skips { Token::new(word, Token::SKIP | (to - from) as u32) } else { Token::BARRIER };
        items[to].entered_from = items[to].entered_from.max(if skips { (to - from) as u8 } else { OUTSIDE });
    }
    let bases = tables.iter().map(|table| table.dispatch.base);
    for at in program.pads_in(range).iter().copied().chain(bases).chain(unwind.frame_changes(range.clone())) {
        items[index_of(at)].entered_from = OUTSIDE;
    }
    for table in tables {
        let dispatch = index_of(table.dispatch.start)..index_of(table.dispatch.branch);
        items[dispatch].iter_mut().for_each(|item| item.token = Token::BARRIER);
    }
    items
}

/// A branch within the function is a barrier here; the caller knows its distance.
fn token(op: Op, function: &Range<Addr>, has_tables: bool, reach: Reach) -> Token {
    let word = op.word();
    let movable = match Flow::of(word) {
        Flow::Next => !Flow::in_branch_group(word) && word != AUTORELEASE_MARKER,
        Flow::Jump(_) | Flow::Call(_) | Flow::Return => true,
        Flow::CallTo(reg) => reg != Reg::LR,
        Flow::JumpTo(_) => !has_tables,
        Flow::Branch(_) | Flow::Trap | Flow::Unknown => false,
    };
    match op {
        _ if !movable || Effects::of(word) == Effects::UNKNOWN => Token::BARRIER,
        Op::Plain(word) => Token::new(word, 0),
        Op::Relative { target, .. } if Insn::is_literal(word) && !reach.covers(target) => Token::BARRIER,
        Op::Relative { target, .. } if function.contains(&target) && op.jump_target().is_some() => Token::BARRIER,
        Op::Relative { target, .. } | Op::Offset { target, .. } => {
            let meant = if is_adrp(word) && target > reach.text_end { target.page() } else { target };
            let offset = u32::try_from(meant - reach.base).ok().filter(|&offset| offset < Token::ADDRESS);
            offset.map_or(Token::BARRIER, |offset| Token::new(word, Token::ADDRESS | offset))
        }
        Op::Outlined { body, link: Link::Call | Link::Jump } => Token::new(word, Token::BODY | body),
        Op::Outlined { .. } | Op::Far { .. } | Op::Gone => Token::BARRIER,
    }
}

/// `ldxr`, `stxr` and their relatives. A branch between the two of a pair may make it fail for ever.
fn is_exclusive(word: u32) -> bool {
    word & 0x3f80_0000 == 0x0800_0000
}

fn may_write_sp(word: u32) -> bool {
    if Effects::memory_base(word) == Some(Reg::SP_OR_ZR) {
        // It loads two registers at most, so only a writeback changes each of three bases.
        let changes_base =
            |base: u8| Effects::of(word & !(31 << 5) | u32::from(base) << 5).clobbers.contains(Reg(base));
        return (0..3).all(changes_base);
    }
    let is_integer = word >> 26 & 7 == 0b100 || word >> 25 & 7 == 0b101;
    let sets_flags = word & 1 << 29 != 0 && word & (1 << 30 | 1 << 24) != 0;
    is_integer && Reg::at(word, 0) == Reg::SP_OR_ZR && !sets_flags
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tells_a_change_of_sp_from_a_use() {
        let writes = [
            0xd100_83ff, // sub sp, sp, #32
            0x9100_013f, // mov sp, x9
            0x927b_e93f, // and sp, x9, #-32
            0xb240_013f, // orr sp, x9, #1
            0xcb29_63ff, // sub sp, sp, x9
            0xa9bf_07e0, // stp x0, x1, [sp, #-16]!
            0xf841_07e0, // ldr x0, [sp], #16
            0x6cc1_23e9, // ldp d9, d8, [sp], #16
        ];
        let uses = [
            0x9100_23e0, // add x0, sp, #8
            0xa940_07e0, // ldp x0, x1, [sp]
            0xf900_07ff, // str xzr, [sp, #8]
            0xf100_041f, // cmp x0, #1
            0xb100_041f, // cmn x0, #1
            0xf240_001f, // tst x0, #1
            0xeb01_001f, // cmp x0, x1
        ];
        assert!(writes.into_iter().all(may_write_sp));
        assert!(!uses.into_iter().any(may_write_sp));
    }
}
