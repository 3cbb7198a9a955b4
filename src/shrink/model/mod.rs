//! What the passes edit: atoms of code and data, and the references between them, all at their old addresses.

pub mod area;
pub mod atoms;
pub mod code;
pub mod data;
pub mod fields;
pub mod jump_table;
pub mod module;
pub mod op;
pub mod order;
pub mod reason;

/// The margin that a pass leaves when it predicts whether a target will be in reach. In practice, the slack of
/// a page and the new unwind tables lengthen no distance from code to data by more.
pub const REACH_MARGIN: i64 = 24 << 10;
