//! The one pass over all of the original code. It finds what no local search can: who branches
//! where, and which addresses in the code are built or read.

use std::ops::Range;

use rayon::prelude::*;

use super::bitmap::Bitmap;
use super::code::{Code, Pos, Side};
use super::edges::{Edge, LIST};
use crate::addr::Addr;
use crate::arm64::convention::CALLEE_SAVED;
use crate::arm64::{Effects, Family, Flow, Insn, Reg};
use crate::read::Sieve;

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

/// Scans all the code. Returns the targets of branches within functions, and the findings of each part in order.
pub fn scan(code: &Code<'_>) -> (Bitmap, Vec<Findings>) {
    let mut labels = Bitmap::new(code.end());
    let scan_part = |sites: &mut Sites, (index, labels)| {
        let mut part = Part { code, first: (index * LIST) as Pos, labels, found: Findings::default() };
        part.scan(sites);
        part.found
    };
    let findings = labels.0.par_chunks_mut(LIST / 64).enumerate().map_init(Sites::default, scan_part).collect();
    (labels, findings)
}

/// Lists the instructions of one family after another, in buffers that serve many parts.
#[derive(Default)]
struct Sites {
    sieve: Sieve,
    has_only_instructions: bool,
    found: Vec<Pos>,
}

impl Sites {
    fn load(&mut self, code: &Code<'_>, range: Range<Pos>) {
        self.sieve.load(code.words(range.clone()), range.start as usize);
        self.has_only_instructions = code.are_instructions(range);
    }

    #[inline(always)]
    fn of(&mut self, code: &Code<'_>, family: Family) -> &[Pos] {
        self.found.clear();
        self.sieve.select(family, &mut self.found);
        if !self.has_only_instructions {
            self.found.retain(|&pos| code.is_instruction(pos));
        }
        &self.found
    }
}

/// A part of the code with [`LIST`] words, so that its calls and branches fit in one list of edges.
struct Part<'a> {
    code: &'a Code<'a>,
    first: Pos,
    labels: &'a mut [u64],
    found: Findings,
}

impl Part<'_> {
    fn scan(&mut self, sites: &mut Sites) {
        let code = self.code;
        sites.load(code, self.first..self.first + LIST as Pos);
        let distance = |site| Flow::distance(code.word(Side::Before, site));
        let edge = |site| Some(Edge { site, target: code.reach(site, distance(site))? });
        let calls = sites.of(code, Family::CALL);
        self.found.crossings.reserve(calls.len() * 5 / 4);
        self.found.crossings.extend(calls.iter().filter_map(|&site| edge(site)));
        let mut function = 0..0;
        for &site in sites.of(code, Family::DIRECT_BRANCH) {
            if site >= function.end {
                function = code.function(site);
            }
            let near = site.wrapping_add((distance(site) >> 2) as Pos);
            if !function.contains(&near) {
                self.found.crossings.extend(edge(site));
            } else if code.is_instruction(near) {
                self.note_label(near);
            }
        }
        self.found.crossings.shrink_to_fit();
        sites.of(code, Family::PC_RELATIVE).iter().for_each(|&site| self.note_reference(site));
        let is_branch = |&&site: &&Pos| {
            Flow::may_jump_indirectly(code.word(Side::Before, site)) && matches!(code.flow(site), Flow::JumpTo(_))
        };
        self.found.indirect_branches.extend(sites.of(code, Family::INDIRECT_OR_UNKNOWN).iter().filter(is_branch));
    }

    #[inline]
    fn note_label(&mut self, label: Pos) {
        match self.labels.get_mut(label.wrapping_sub(self.first) as usize / 64) {
            Some(block) => *block |= 1 << (label % 64),
            None => self.found.far_labels.push(label),
        }
    }

    #[inline]
    fn note_reference(&mut self, site: Pos) {
        let code = self.code;
        match code.insn(Side::Before, site) {
            Insn::Adrp { rd, page } if !code.positions(page..page + 0x1000).is_empty() => {
                self.note_page(site, rd, page)
            }
            Insn::Adr { rd, target } => self.note_address(site, rd, target),
            Insn::Literal { op, target, .. } => self.note_access(target, 1 << op.scale()),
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

/// The instructions in the straight line after `site` that read what it leaves in `reg`. The line ends at
/// the next write of `reg`, so the lines of one register never overlap and together take linear time.
pub fn users(code: &Code<'_>, side: Side, site: Pos, reg: Reg) -> impl Iterator<Item = Pos> {
    let mut holds = reg != Reg::SP_OR_ZR;
    let step = move |pos| {
        if !holds || !code.is_instruction(pos) {
            return None;
        }
        let (effects, flow) = (Effects::of(code.word(side, pos)), code.flow(pos));
        let lost_in_call = matches!(flow, Flow::Call(_) | Flow::CallTo(_)) && !CALLEE_SAVED.contains(reg);
        holds = flow.falls_through() && !lost_in_call && !effects.clobbers.contains(reg);
        Some((effects.reads.contains(reg) && effects != Effects::UNKNOWN).then_some(pos))
    };
    (site + 1..).map_while(step).flatten()
}
