//! What each relocation referred to, in image addresses.

use crate::addr::Addr;

/// How an instruction's field refers to its target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InstructionField {
    /// `b` or `bl`.
    Branch26,
    /// `adrp`.
    Page21,
    /// The low 12 bits, in an `add`, load or store.
    PageOff12,
}

/// A relocated instruction, as a link that applied no hints would leave it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InstructionTarget {
    pub place: Addr,
    /// The address that the field is made from, addend included. Where the linker went through a
    /// stub, a thunk or a pointer slot, it is that; where it relaxed a load, it is the symbol.
    pub target: Addr,
    pub field: InstructionField,
}

/// A relocated field that is no instruction. It holds `referent + addend - subtrahend`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DataTarget {
    pub place: Addr,
    /// In bytes: 4 or 8.
    pub size: u8,
    /// The symbol's address, or its slot's for a pointer to the GOT.
    pub referent: Addr,
    pub addend: i64,
    /// `None` for a pointer, which the image also lists as a rebase or binding. For a self-relative
    /// field it is the place, or a symbol before it with the difference in `addend`.
    pub subtrahend: Option<Addr>,
}
