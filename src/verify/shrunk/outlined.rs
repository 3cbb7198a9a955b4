//! What an outlined body may hold, and that the registers which its call uses up are dead.

use super::function::{Match, Original};
use super::stream::Link;
use super::{Check, ensure};
use crate::arm64::{Effects, Flow, Reg, RegSet};

/// `mov x29, x29`, which the Objective-C runtime looks for at a return address.
const AUTORELEASE_MARKER: u32 = 0xaa1d_03fd;
const FRAME_POINTER: Reg = Reg(29);
/// Each sweep settles one more level of loops. Past this many, nothing counts as dead.
const MAX_SWEEPS: usize = 64;

pub fn may_outline(word: u32, in_tail: bool) -> bool {
    let (effects, flow) = (Effects::of(word), Flow::of(word));
    let is_system = flow == Flow::Next && Flow::in_branch_group(word);
    let is_plain = effects != Effects::UNKNOWN && !is_system && flow != Flow::Trap && word != AUTORELEASE_MARKER;
    let touches_frame = (effects.reads | effects.clobbers).contains(Reg::LR)
        || effects.clobbers.contains(FRAME_POINTER)
        || writes_sp(word);
    is_plain && (in_tail || !touches_frame)
}

fn writes_sp(word: u32) -> bool {
    const BY_RESULT: [(u32, u32); 4] = [
        (0x3f00_0000, 0x1100_0000), // add, sub (immediate)
        (0x3f80_0000, 0x1200_0000), // and, eor (immediate)
        (0x7f80_0000, 0x3200_0000), // orr (immediate)
        (0x3f20_0000, 0x0b20_0000), // add, sub (extended register)
    ];
    const BY_WRITEBACK: [(u32, u32); 3] = [
        (0x3a80_0000, 0x2880_0000), // ldp, stp
        (0x3b20_0400, 0x3800_0400), // ldr, str
        (0xbe80_0000, 0x0c80_0000), // ld1, st1 and relatives
    ];
    let writes = |low, forms: &[(u32, u32)]| {
        Reg::at(word, low) == Reg::SP_OR_ZR && forms.iter().any(|&(mask, form)| word & mask == form)
    };
    writes(0, &BY_RESULT) || writes(5, &BY_WRITEBACK)
}

/// `edges` are the branches inside the function, ascending, as (from, to).
pub fn check_links(original: &Original<'_>, found: &Match, edges: &[(usize, usize)]) -> Check {
    let is_exclusive = |index: &usize| original.word(*index) & 0x3f80_0000 == 0x0800_0000;
    let exclusive = (0..found.len()).find(is_exclusive).map(|index| original.addr(index));
    ensure(exclusive.is_none(), exclusive, "a function with an exclusive load or store is outlined from")?;
    if !found.sequences.iter().any(|sequence| sequence.returns) {
        return Ok(());
    }
    let live = live_registers(original, found, edges);
    found.sequences.iter().filter(|sequence| sequence.returns).try_for_each(|sequence| {
        let used_up = if let Link::Saved(spare) = sequence.link { spare } else { Reg::LR };
        let at = original.addr(sequence.words.start);
        ensure(!live[sequence.words.end].contains(used_up), at, "the call of an outlined body destroys a live register")
    })
}

/// What may be read from each word on, with no calling convention assumed.
fn live_registers(original: &Original<'_>, found: &Match, edges: &[(usize, usize)]) -> Vec<RegSet> {
    let mut steps: Vec<_> = (0..found.len()).map(|index| Effects::of(original.word(index))).collect();
    for edit in &found.edits {
        steps[edit.index] = edit.encode(original.addr(edit.index)).map_or(Effects::UNKNOWN, |new| Effects::of(new.0));
    }
    let mut live = vec![RegSet::NONE; found.len() + 1];
    live[found.len()] = RegSet::ALL;
    for _ in 0..MAX_SWEEPS {
        let (mut grew, mut edges) = (false, edges.iter().rev().peekable());
        for (index, effects) in steps.iter().enumerate().rev() {
            let targets = std::iter::from_fn(|| edges.next_if(|edge| edge.0 == index));
            let elsewhere = targets.map(|edge| live[edge.1]).reduce(RegSet::union).unwrap_or(RegSet::ALL);
            let after = match Flow::of(original.word(index)) {
                Flow::Next => live[index + 1],
                Flow::Branch(_) => elsewhere | live[index + 1],
                Flow::Jump(_) | Flow::JumpTo(_) => elsewhere,
                _ => RegSet::ALL,
            };
            let before = effects.reads | (after - effects.writes);
            grew |= std::mem::replace(&mut live[index], before) != before;
        }
        if !grew {
            return live;
        }
    }
    vec![RegSet::ALL; live.len()]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_tail_may_touch_the_frame() {
        let frame = [
            0xd100_83ff, // sub sp, sp, #32
            0x927b_e93f, // and sp, x9, #-32
            0xb240_013f, // orr sp, x9, #1
            0xcb29_63ff, // sub sp, sp, x9
            0xa9bf_07e0, // stp x0, x1, [sp, #-16]!
            0xf841_07e0, // ldr x0, [sp], #16
            0x4cdf_73e0, // ld1 {v0.16b}, [sp], #16
            0x9100_03fd, // mov x29, sp
            0xaa1e_03e0, // mov x0, x30
        ];
        let plain = [0x9100_23e0, 0xa940_07e0, 0xf100_041f, 0xf240_001f]; // add x0, sp; ldp [sp]; cmp; tst
        let never = [AUTORELEASE_MARKER, 0xd400_1001, 0xd503_3bbf, 0xd420_0020]; // svc; dmb; brk
        assert!(frame.iter().all(|&word| may_outline(word, true) && !may_outline(word, false)));
        assert!(plain.iter().all(|&word| may_outline(word, false)));
        assert!(!never.iter().any(|&word| may_outline(word, true)));
    }
}
