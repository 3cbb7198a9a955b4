//! A jump table that can be rewritten.

use crate::addr::Addr;
use crate::graph::dispatch::Dispatch;

/// One dispatch with its table. Copies of a dispatch may share a table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JumpTable {
    pub dispatch: Dispatch,
    pub place: Addr,
    /// Where each entry leads.
    pub targets: Vec<Addr>,
}
