//! Formats a long listing on all threads. `write!` would cost more than the analysis does.

use std::io::{self, Write};
use std::ops::Range;

use rayon::prelude::*;

use super::listing::{Entry, Function, Listing};
use crate::addr::Addr;
use crate::arm64::{Insn, disassemble};
use crate::text::push_hex;

/// How many functions one task formats.
const FUNCTIONS_PER_TASK: usize = 64;
/// How many tasks run before their text is written out, which bounds the memory.
const TASKS: usize = 32;

/// Text that is appended to without the machinery of `std::fmt`.
#[derive(Clone, Default)]
pub struct Buffer(pub Vec<u8>);

impl Buffer {
    #[inline]
    pub fn text(&mut self, text: &str) -> &mut Self {
        self.0.extend_from_slice(text.as_bytes());
        self
    }

    pub fn number(&mut self, number: impl itoa::Integer) -> &mut Self {
        self.text(itoa::Buffer::new().format(number))
    }

    pub fn addr(&mut self, Addr(addr): Addr) -> &mut Self {
        push_hex(&mut self.0, addr);
        self
    }

    pub fn json(&mut self, value: &(impl serde::Serialize + ?Sized)) -> &mut Self {
        serde_json::to_writer(&mut self.0, value).expect("a vector takes anything");
        self
    }

    /// As [`disassemble`], with a short cut for the commonest instructions.
    pub fn instruction(&mut self, word: u32, pc: Addr) -> &mut Self {
        match Insn::decode(word, pc) {
            Insn::Nop => self.text("nop"),
            Insn::Adrp { rd, page } if rd.0 < 31 => self.text("adrp x").number(rd.0).text(", ").addr(page),
            Insn::Adr { rd, target } if rd.0 < 31 => self.text("adr x").number(rd.0).text(", ").addr(target),
            Insn::Add { rd, rn, imm: imm @ 1..4096 } if rd.0 < 31 && rn.0 < 31 => {
                self.text("add x").number(rd.0).text(", x").number(rn.0).text(", #").addr(Addr(imm as u64))
            }
            _ => self.text(&disassemble(word, pc)),
        }
    }
}

impl Listing<'_> {
    /// Writes what `format` makes of each function that is shown, in order.
    /// The first `skip` bytes of the whole are dropped, so that a list can lose its leading comma.
    pub(super) fn write_functions(
        &self,
        out: &mut dyn Write,
        mut skip: usize,
        format: impl Fn(&mut Buffer, &Function, &[Entry]) + Sync,
    ) -> io::Result<()> {
        let count = self.functions.len();
        let tasks: Vec<_> =
            (0..count).step_by(FUNCTIONS_PER_TASK).map(|at| at..count.min(at + FUNCTIONS_PER_TASK)).collect();
        let mut buffers = vec![Buffer::default(); TASKS];
        for batch in tasks.chunks(TASKS) {
            buffers.par_iter_mut().zip(batch).for_each(|(buffer, task): (_, &Range<usize>)| {
                buffer.0.clear();
                self.by_function(task.clone()).for_each(|(function, entries)| format(buffer, function, entries));
            });
            for buffer in buffers[..batch.len()].iter().filter(|buffer| !buffer.0.is_empty()) {
                out.write_all(&buffer.0[std::mem::take(&mut skip)..])?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_short_cut_reads_as_the_disassembler_does() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let (word, pc) =
                (random.u32(..) & !0x1f00_0000 | 0x1000_0000, Addr(random.u64(..) >> random.u32(..64) << 2));
            let add = random.u32(..) & !0xbf80_0000 | 0x9100_0000;
            for word in [word, add] {
                assert_eq!(String::from_utf8_lossy(&Buffer::default().instruction(word, pc).0), disassemble(word, pc));
            }
        }
    }
}
