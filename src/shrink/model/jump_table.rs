//! A jump table that can be rewritten.

use crate::addr::Addr;
use crate::arm64::{Entries, Reg};

/// `adr xd, base; ldr xe, [xt, xi]; add xd, xd, xe`, and the `br xd` after them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dispatch {
    pub start: Addr,
    pub branch: Addr,
    pub base: Addr,
    pub entries: Entries,
    pub table: Reg,
}

/// One dispatch with its table. Copies of a dispatch may share a table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JumpTable {
    pub dispatch: Dispatch,
    pub place: Addr,
    /// Where each entry leads.
    pub targets: Vec<Addr>,
}
