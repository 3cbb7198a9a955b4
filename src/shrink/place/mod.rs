//! Gives every atom and section its new address.

pub mod layout;
pub mod sections;
