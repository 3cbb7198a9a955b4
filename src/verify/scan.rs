//! The one pass over all of the original code. It finds what no local search can: who branches
//! where, and which addresses in the code are built or read.
//!
//! A word's top byte tells whether it matters here. So each block of 64 words is first turned into
//! a few masks without branching, and only the set bits are visited.

use std::ops::Range;

use rayon::prelude::*;

use super::bitmap::{Bitmap, ones};
use super::code::{Code, Pos, Side};
use super::convention::CALLEE_SAVED;
use super::edges::{Edge, LIST};
use crate::addr::Addr;
use crate::arm64::{Effects, Flow, Insn, Reg};

const BLOCKS_PER_TASK: usize = LIST / 64;
/// How far a built address is followed to its uses.
const WINDOW: Pos = 64;

/// The classes of word, as bit numbers.
const CALL: u32 = 0;
const BRANCH: u32 = 1;
const RARE: u32 = 2;

/// What one part of the code holds.
#[derive(Default)]
pub struct Findings {
    /// Calls, and branches from one function into another.
    pub crossings: Vec<Edge>,
    /// Targets of branches within a function that lie outside this part.
    pub far_labels: Vec<Pos>,
    /// Each `br`, ascending.
    pub indirect_branches: Vec<Pos>,
    /// Instructions whose address is built.
    pub addresses_taken: Vec<Pos>,
    /// Each store of such an address.
    pub addresses_stored: Vec<Edge>,
    /// Each `br` or `blr` through such an address.
    pub resolved: Vec<Edge>,
    /// Words of code that are read or written as data.
    pub accessed: Vec<Range<Pos>>,
}

/// The targets of branches within a function, and the findings of each part in order.
pub fn scan(code: &Code<'_>) -> (Bitmap, Vec<Findings>) {
    let classes = std::array::from_fn(|top| class_of((top as u32) << 24));
    let mut labels = Bitmap::new(code.end());
    let parts = labels.0.par_chunks_mut(BLOCKS_PER_TASK).enumerate().map(|(task, labels)| {
        let first = (task * BLOCKS_PER_TASK * 64) as Pos;
        let next_bound = code.bounds.partition_point(|&bound| bound <= first);
        let mut part = Part { code, first, labels, next_bound, found: Findings::default() };
        part.found.crossings.reserve(LIST / 8);
        (0..part.labels.len() as Pos).for_each(|block| part.scan_block(first + block * 64, &classes));
        part.found.crossings.shrink_to_fit();
        part.found
    });
    let findings = parts.collect();
    (labels, findings)
}

fn class_of(word: u32) -> u8 {
    match Flow::of(word) {
        Flow::Call(_) => 1 << CALL,
        Flow::Jump(_) | Flow::Branch(_) => 1 << BRANCH,
        Flow::JumpTo(_) => 1 << RARE,
        _ => u8::from(Insn::is_adr_or_adrp(word) || Insn::is_literal(word)) << RARE,
    }
}

/// One bit of each byte.
#[inline]
fn gather(bytes: &[u8; 64], bit: u32) -> u64 {
    let eight = |bytes: &[u8; 8]| {
        (u64::from_le_bytes(*bytes) >> bit & 0x0101_0101_0101_0101).wrapping_mul(0x0102_0408_1020_4080) >> 56
    };
    bytes.as_chunks().0.iter().enumerate().fold(0, |mask, (index, bytes)| mask | eight(bytes) << (index * 8))
}

struct Part<'a> {
    code: &'a Code<'a>,
    first: Pos,
    labels: &'a mut [u64],
    /// The index in `code.bounds` of the end of the function last seen.
    next_bound: usize,
    found: Findings,
}

impl Part<'_> {
    fn scan_block(&mut self, start: Pos, classes: &[u8; 256]) {
        let code = self.code;
        let instructions = code.instructions.0[start as usize / 64];
        if instructions == 0 {
            return;
        }
        let mut block = [0; 64];
        let mut classify = |words: &[[u8; 4]]| {
            block.iter_mut().zip(words).for_each(|(class, word)| *class = classes[usize::from(word[3])]);
        };
        let rest = &code.words[start as usize..];
        match rest.first_chunk::<64>() {
            Some(whole) => classify(whole),
            None => classify(rest),
        }
        let sites = |class| ones(gather(&block, class) & instructions).map(|index| start + index);
        let edge = |site| Some(Edge { site, target: code.reach(site, Flow::distance(code.word(Side::Before, site)))? });
        self.found.crossings.extend(sites(CALL).filter_map(edge));
        sites(BRANCH).filter_map(edge).for_each(|edge| self.note_branch(edge));
        sites(RARE).for_each(|site| self.note_rare(site));
    }

    #[inline]
    fn note_branch(&mut self, edge: Edge) {
        let bounds = &self.code.bounds;
        while bounds[self.next_bound] <= edge.site {
            self.next_bound += 1;
        }
        if !(bounds[self.next_bound - 1]..bounds[self.next_bound]).contains(&edge.target) {
            self.found.crossings.push(edge);
        } else if let Some(block) = self.labels.get_mut(edge.target.wrapping_sub(self.first) as usize / 64) {
            *block |= 1 << (edge.target % 64);
        } else {
            self.found.far_labels.push(edge.target);
        }
    }

    #[inline]
    fn note_rare(&mut self, site: Pos) {
        let code = self.code;
        match code.insn(Side::Before, site) {
            Insn::Adrp { rd, page } if !code.positions(page..page + 0x1000).is_empty() => {
                self.note_page(site, rd, page)
            }
            Insn::Adr { rd, target } => self.note_address(site, rd, target),
            Insn::Literal { op, target, .. } => self.note_access(target, 1 << op.scale()),
            Insn::Other if matches!(code.flow(site), Flow::JumpTo(_)) => self.found.indirect_branches.push(site),
            _ => {}
        }
    }

    fn note_page(&mut self, site: Pos, reg: Reg, page: Addr) {
        for user in users(self.code, Side::Before, site, reg) {
            match self.code.insn(Side::Before, user) {
                Insn::Add { rd, imm, .. } => self.note_address(user, rd, page.offset(imm)),
                Insn::Access { op, rn, offset, .. } if rn == reg => {
                    self.note_access(page.offset(offset), 1 << op.scale());
                }
                _ => {}
            }
        }
    }

    fn note_address(&mut self, site: Pos, reg: Reg, addr: Addr) {
        let code = self.code;
        let Some(target) = code.pos(addr) else { return };
        let is_instruction = code.is_instruction(target);
        self.found.addresses_taken.extend(is_instruction.then_some(target));
        for user in users(code, Side::Before, site, reg) {
            match (code.insn(Side::Before, user), code.flow(user)) {
                (Insn::Access { op, rn, offset, .. }, _) if rn == reg => {
                    self.note_access(addr.offset(offset), 1 << op.scale());
                }
                (_, Flow::JumpTo(_) | Flow::CallTo(_)) if is_instruction => {
                    self.found.resolved.push(Edge { site: user, target });
                }
                _ => match Effects::memory_base(code.word(Side::Before, user)) {
                    Some(base) if base == reg => self.note_access(addr, 1),
                    Some(_) => self.found.addresses_stored.push(Edge { site: user, target }),
                    None => {}
                },
            }
        }
    }

    fn note_access(&mut self, addr: Addr, size: u64) {
        let words = self.code.positions(addr..addr + size);
        if !words.is_empty() {
            self.found.accessed.push(words);
        }
    }
}

/// The instructions in the straight line after `site` that read what it leaves in `reg`.
pub fn users(code: &Code<'_>, side: Side, site: Pos, reg: Reg) -> impl Iterator<Item = Pos> {
    let mut holds = true;
    let step = move |pos| {
        if !holds || !code.is_instruction(pos) {
            return None;
        }
        let (effects, flow) = (Effects::of(code.word(side, pos)), code.flow(pos));
        let lost_in_call = matches!(flow, Flow::Call(_) | Flow::CallTo(_)) && !CALLEE_SAVED.contains(reg);
        holds = flow.falls_through() && !lost_in_call && !effects.clobbers.contains(reg);
        Some((effects.reads.contains(reg) && effects != Effects::UNKNOWN).then_some(pos))
    };
    (site + 1..site + WINDOW).map_while(step).flatten()
}
