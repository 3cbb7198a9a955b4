//! The arm64 instruction model, in four views of one 32-bit word.
//!
//! - [`Insn`]: the few forms that build or use an address, which can be decoded and encoded.
//! - [`Computed`]: the forms that jump tables and address arithmetic use.
//! - [`Flow`]: where control goes next.
//! - [`Effects`]: which general registers any instruction reads and writes.
//!
//! Beside them are quick tests of a word's class or [`Family`], the [`opcode`]s that are written whole, and the
//! calling [`convention`]. No other module knows how an instruction is encoded.

mod class;
mod computed;
pub mod convention;
mod effects;
mod family;
mod flow;
mod insn;
mod integer;
mod jump_table;
mod memory;
pub mod opcode;
mod prologue;
mod reg;
mod scan;
mod show;
mod skip;
#[cfg(test)]
mod tests;

pub use class::*;
pub use computed::Computed;
pub use effects::Effects;
pub use family::{Family, TopBytes};
pub use flow::{Flow, with_link, without_link};
pub use insn::{Insn, MemOp, page_offset_field, pc_relative};
pub use integer::{Condition, Flags, Integer, Test, may_set_flags, width_mask};
pub use jump_table::Entries;
pub use memory::{Extent, Pair, Transfer, extent, steps_through_memory};
pub use opcode::{NOP, RET};
pub use prologue::{LINK_STASH, may_change_frame, stores_link, with_stashed_link, without_stashed_link};
pub use reg::{Reg, RegSet};
pub use show::{disassemble, is_instruction};
pub use skip::{ignores_register, ignores_registers};

/// The unit of `adrp`.
pub const ADRP_PAGE: u64 = 0x1000;
/// The unit in which Apple's systems map segments, and so that in which a file shrinks.
pub const PAGE: u64 = 0x4000;

/// `word[low + len - 1 : low]`.
#[inline]
const fn bits(word: u32, low: u32, len: u32) -> u32 {
    word >> low & ((1 << len) - 1)
}
