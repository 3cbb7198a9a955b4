//! What the passes edit: atoms of code and data, and the references between them, all at their old addresses.

pub mod atoms;
pub mod code;
pub mod data;
pub mod fields;
pub mod graph;
pub mod module;
pub mod op;
