//! Where each address goes when code is compacted, and the tables rewritten to follow it.

mod address_map;

pub use address_map::{AddressMap, Fold, MapBuilder};
