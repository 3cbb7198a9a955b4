//! Turns operations back into instructions, at their new addresses.

use std::ops::Range;

use rayon::prelude::*;

use super::code::{B, BL, Code, Link, Op, addresses, is_adrp, offset_field};
use super::program::Program;
use crate::addr::Addr;
use crate::arm64::{Flow, Insn, Reg, pc_relative};
use crate::error::{Result, error};
use crate::reloc::Misfit;
use crate::reloc::arm64::{BRANCH26, PAGE21};
use crate::remap::AddressMap;

/// Writes instructions one after another.
struct Encoder<'a> {
    program: &'a Program<'a>,
    map: &'a AddressMap,
    /// The address of `out`.
    start: Addr,
    out: &'a mut [[u8; 4]],
    pc: Addr,
}

/// Fills `out`, the zeroed bytes of the new `__text`.
pub fn text(program: &Program, map: &AddressMap, out: &mut [u8]) -> Result<()> {
    let start = map.new_text().start;
    let mut rest = out;
    let mut parts = Vec::with_capacity(program.pieces.len());
    for piece in program.pieces.iter().rev() {
        let pc = map.start(piece.range.start);
        parts.push((piece, pc, rest.split_off_mut((pc - start) as usize..).expect("pieces keep their order")));
    }
    let mut bodies = Encoder::new(program, map, start, rest);
    program.outlined.ops().iter().try_for_each(|&op| bodies.op(op).map_err(|misfit| out_of_reach(start, &misfit)))?;

    let failures = parts.into_par_iter().filter_map(|(piece, pc, out)| {
        let mut encoder = Encoder::new(program, map, pc, out);
        match piece.survivor {
            Some(_) if !piece.taken => None,
            Some(_) => encoder.put_ops([(pc, Op::Relative { word: B, target: piece.range.start })].into_iter()).err(),
            None if piece.rigid.is_none() && program.code.resized(&piece.range).next().is_none() => {
                encoder.copy_function(&piece.range).err()
            }
            None => encoder.put_ops(program.code.ops(&piece.range)).err(),
        }
    });
    failures.find_last(|_| true).map_or(Ok(()), Err)
}

/// Fills `out` with a code section of the block.
pub fn section(program: &Program, code: &Code, map: &AddressMap, out: &mut [u8]) -> Result<()> {
    let ops = addresses(&code.range()).map(|at| (at, code.op(at)));
    Encoder::new(program, map, map.start(code.range().start), out).put_ops(ops)
}

fn out_of_reach(at: Addr, misfit: &Misfit) -> crate::Error {
    error!(Refused, "the instruction at {at} could not reach its target any more: {misfit}")
}

impl<'a> Encoder<'a> {
    fn new(program: &'a Program<'a>, map: &'a AddressMap, pc: Addr, out: &'a mut [u8]) -> Self {
        Self { program, map, start: pc, out: out.as_chunks_mut().0, pc }
    }

    /// The quick way for a function whose distances all stay.
    fn copy_function(&mut self, function: &Range<Addr>) -> Result<()> {
        let bytes = self.program.code.bytes(function);
        self.out.as_flattened_mut()[..bytes.len()].copy_from_slice(bytes);
        self.program.code.references(function).try_for_each(|(at, op)| {
            self.pc = self.start.offset(at - function.start);
            self.op(op).map_err(|misfit| out_of_reach(at, &misfit))
        })
    }

    #[inline]
    fn put_ops(&mut self, mut ops: impl Iterator<Item = (Addr, Op)>) -> Result<()> {
        ops.try_for_each(|(at, op)| self.op(op).map_err(|misfit| out_of_reach(at, &misfit)))
    }

    #[inline]
    fn put(&mut self, word: u32) {
        self.out[(self.pc - self.start) as usize / 4] = word.to_le_bytes();
        self.pc = self.pc + 4;
    }

    #[inline]
    fn op(&mut self, op: Op) -> Result<(), Misfit> {
        match op {
            Op::Gone => {}
            Op::Plain(word) => self.put(word),
            Op::Relative { word, target } => self.relative(word, target)?,
            Op::Offset { word, target } => self.offset(word, target)?,
            Op::Far { rd, target } => {
                let rd = u32::from(rd.0);
                self.relative(0x9000_0000 | rd, target)?; // adrp rd
                self.offset(0x9100_0000 | rd << 5 | rd, target)?; // add rd, rd
            }
            Op::Outlined { body, link: Link::Jump } => self.enter(B, body)?,
            Op::Outlined { body, link: Link::Call } => self.enter(BL, body)?,
            Op::Outlined { body, link: Link::Saved(spare) } => {
                self.copy(spare, Reg::LR);
                self.enter(BL, body)?;
                self.copy(Reg::LR, spare);
            }
        }
        Ok(())
    }

    fn relative(&mut self, word: u32, target: Addr) -> Result<(), Misfit> {
        let (map, wide) = (self.map, u64::from(word));
        let encoded = if matches!(word, B | BL) {
            BRANCH26.encode(wide, map.callee(target) - self.pc)
        } else if is_adrp(word) {
            PAGE21.encode(wide, map.address(target).page() - self.pc.page())
        } else {
            let new = if Flow::is_direct_branch(word) { map.callee(target) } else { map.address(target) };
            pc_relative(word).expect("the word was decoded as relative").encode(wide, new - self.pc)
        };
        self.put(encoded? as u32);
        Ok(())
    }

    fn offset(&mut self, word: u32, target: Addr) -> Result<(), Misfit> {
        let address = self.map.address(target);
        self.put(offset_field(word).encode(word.into(), address - address.page())? as u32);
        Ok(())
    }

    fn enter(&mut self, word: u32, body: u32) -> Result<(), Misfit> {
        let entry = self.map.new_text().start + self.program.outlined.entry(body);
        self.put(BRANCH26.encode(word.into(), entry - self.pc)? as u32);
        Ok(())
    }

    fn copy(&mut self, rd: Reg, rm: Reg) {
        self.put(Insn::Move { rd, rm }.encode(self.pc).expect("any move can be encoded"));
    }
}
