//! Turns operations back into instructions, at their new addresses.

use std::ops::Range;

use rayon::prelude::*;

use crate::addr::Addr;
use crate::arm64::opcode::{self, B, BL};
use crate::arm64::{Flow, Insn, LINK_STASH, Reg, is_adrp, is_bit_test, page_offset_field};
use crate::error::{Result, error};
use crate::reloc::Misfit;
use crate::reloc::arm64::{ADR21, BRANCH14, BRANCH26, OFFSET19, PAGE21};
use crate::remap::AddressMap;
use crate::shrink::model::code::{Code, Marks};
use crate::shrink::model::module::Module;
use crate::shrink::model::op::{BodyLink, Op};
use crate::shrink::place::layout::Placement;

/// Writes instructions one after another.
struct Encoder<'a> {
    module: &'a Module<'a>,
    map: &'a AddressMap,
    /// Where the outlined bodies start.
    bodies: Addr,
    /// The new address of the first word of `out`.
    start: Addr,
    out: &'a mut [[u8; 4]],
    pc: Addr,
}

/// Fills `out`, the zeroed bytes of the new `__text`.
pub fn text(module: &Module, layout: &Placement, out: &mut [u8]) -> Result<()> {
    let (map, start) = (&layout.map, layout.bodies);
    let nonempty = module.atoms.iter().filter(|atom| module.size_of(atom) > 0);
    let mut places: Vec<_> = nonempty.map(|atom| (map.start(atom.range.start), Some(atom))).collect();
    places.insert(0, (start, None));
    places.sort_by_key(|place| place.0);
    let (mut rest, mut parts, mut body_bytes) = (out, Vec::with_capacity(places.len()), &mut [][..]);
    for (pc, atom) in places.into_iter().rev() {
        let bytes = rest.split_off_mut((pc - map.new_text().start) as usize..).expect("the places descend");
        match atom {
            Some(atom) => parts.push((atom, pc, bytes)),
            None => body_bytes = bytes,
        }
    }
    let mut bodies = Encoder::new(module, layout, start, body_bytes);
    let put_bodies = || module.outlined.ops().iter().try_for_each(|&op| bodies.op_from(start, op));

    let failures = parts.into_par_iter().filter_map(|(atom, pc, out)| {
        let mut encoder = Encoder::new(module, layout, pc, out);
        match atom.survivor {
            Some(_) => encoder.op_from(atom.range.start, Op::Relative { word: B, target: atom.range.start }).err(),
            None => encoder.put_code(&module.code, &atom.range, atom.is_rigid()).err(),
        }
    });
    let (bodies, failure) = rayon::join(put_bodies, || failures.find_last(|_| true));
    failure.map_or(bodies, Err)
}

/// Fills `out` with a code section other than `__text`, such as the stubs.
pub fn section(module: &Module, code: &Code, layout: &Placement, out: &mut [u8]) -> Result<()> {
    Encoder::new(module, layout, layout.map.start(code.range().start), out).put_code(code, &code.range(), true)
}

#[cold]
fn out_of_reach(at: Addr, misfit: &Misfit) -> crate::Error {
    error!(Refused, "the instruction at {at} could not reach its target any more: {misfit}")
}

impl<'a> Encoder<'a> {
    fn new(module: &'a Module<'a>, layout: &'a Placement, pc: Addr, out: &'a mut [u8]) -> Self {
        Self { module, map: &layout.map, bodies: layout.bodies, start: pc, out: out.as_chunks_mut().0, pc }
    }

    fn put_code(&mut self, code: &Code, range: &Range<Addr>, is_rigid: bool) -> Result<()> {
        let mut done = range.start;
        for (old, size) in code.resized(range) {
            self.put_stretch(code, &(done..old.start), true)?;
            if size > 0 {
                self.op_from(old.start, code.op(old.start))?;
            }
            done = old.end;
        }
        self.put_stretch(code, &(done..range.end), is_rigid || done > range.start)
    }

    /// Copies words that keep their distances from each other, and re-encodes those that refer out of the stretch.
    /// Conditional branches are checked only if `may_leave` is set, since only a rigid function has any that leave
    /// it.
    #[inline]
    fn put_stretch(&mut self, code: &Code, stretch: &Range<Addr>, may_leave: bool) -> Result<()> {
        let (words, first) = (code.words(stretch), self.pc);
        self.out[(first - self.start) as usize / 4..][..words.len()].copy_from_slice(words);
        let leaves = |&at: &Addr| !stretch.contains(&at.offset(Flow::distance(code.word(at))));
        let mut aim = |at: Addr| {
            self.pc = first.offset(at - stretch.start);
            self.op_from(at, code.op(at))
        };
        code.marked(stretch, Marks::builders).try_for_each(&mut aim)?;
        let branches = |marks: &Marks| marks.jumps | if may_leave { marks.conditionals } else { 0 };
        code.marked(stretch, branches).filter(leaves).try_for_each(aim)?;
        self.pc = first.offset(stretch.end - stretch.start);
        Ok(())
    }

    /// Writes an operation. `at` is its old address, which an error names.
    #[inline(always)]
    fn op_from(&mut self, at: Addr, op: Op) -> Result<()> {
        self.op(op).map_err(|misfit| out_of_reach(at, &misfit))
    }

    #[inline]
    fn put(&mut self, word: u32) {
        self.out[(self.pc - self.start) as usize / 4] = word.to_le_bytes();
        self.pc = self.pc + 4;
    }

    #[inline(always)]
    fn op(&mut self, op: Op) -> Result<(), Misfit> {
        match op {
            Op::Gone => {}
            Op::Plain(word) => self.put(word),
            Op::Relative { word, target } => self.relative(word, target)?,
            Op::Offset { word, target } => self.offset(word, self.map.address(target))?,
            Op::Biased { word, anchor, addend } => {
                let address = self.map.address(anchor).offset(addend.into());
                match is_adrp(word) {
                    true => self.put(PAGE21.encode(word.into(), address.page() - self.pc.page())? as u32),
                    false => self.offset(word, address)?,
                }
            }
            Op::Far { rd, target } => {
                self.relative(opcode::adrp(rd), target)?;
                self.offset(opcode::add(rd, rd), self.map.address(target))?;
            }
            Op::Outlined { body, link: BodyLink::Jump } => self.enter(B, body)?,
            Op::Outlined { body, link: BodyLink::Call } => self.enter(BL, body)?,
            Op::Outlined { body, link: BodyLink::Stashed } => {
                self.copy(LINK_STASH, Reg::LR);
                self.enter(BL, body)?;
            }
            Op::Outlined { body, link: BodyLink::Saved(spare) } => {
                self.copy(spare, Reg::LR);
                self.enter(BL, body)?;
                self.copy(Reg::LR, spare);
            }
        }
        Ok(())
    }

    #[inline]
    fn relative(&mut self, word: u32, target: Addr) -> Result<(), Misfit> {
        let (map, wide) = (self.map, u64::from(word));
        let encoded = match word {
            B | BL => BRANCH26.encode(wide, map.callee(target) - self.pc),
            _ if is_adrp(word) => PAGE21.encode(wide, map.address(target).page() - self.pc.page()),
            _ if is_bit_test(word) => BRANCH14.encode(wide, map.callee(target) - self.pc),
            _ if Flow::is_conditional(word) => OFFSET19.encode(wide, map.callee(target) - self.pc),
            _ if Insn::is_literal(word) => OFFSET19.encode(wide, map.address(target) - self.pc),
            _ => ADR21.encode(wide, map.address(target) - self.pc),
        };
        self.put(encoded? as u32);
        Ok(())
    }

    fn offset(&mut self, word: u32, address: Addr) -> Result<(), Misfit> {
        let field = page_offset_field(word).expect("only such words are lifted as page offsets");
        self.put(field.encode(word.into(), address - address.page())? as u32);
        Ok(())
    }

    fn enter(&mut self, word: u32, body: u32) -> Result<(), Misfit> {
        let entry = self.bodies + self.module.outlined.entry(body);
        self.put(BRANCH26.encode(word.into(), entry - self.pc)? as u32);
        Ok(())
    }

    fn copy(&mut self, rd: Reg, rm: Reg) {
        self.put(Insn::Move { rd, rm }.encode(self.pc).expect("any move can be encoded"));
    }
}
