//! The savings. Each pass is one function that edits the [`Module`](super::model::module::Module).

pub mod delete;
pub mod fold;
pub mod neighbours;
pub mod outline;
