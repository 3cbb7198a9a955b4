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

/// The most by which slack and tables can lengthen a distance from code to data, in practice.
pub const REACH_MARGIN: i64 = 24 << 10;
