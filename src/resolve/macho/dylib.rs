//! A dynamic library, as a link sees it.

use super::target::Version;

pub const LIBSYSTEM: &[u8] = b"/usr/lib/libSystem.B.dylib";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Export {
    pub is_weak: bool,
    pub is_thread_local: bool,
}

/// What a library offers, and how a load command names it.
#[derive(Clone, Debug, Default)]
pub struct Dylib {
    pub install_name: Box<[u8]>,
    pub current_version: Version,
    pub compatibility_version: Version,
    pub exports: Vec<(Box<[u8]>, Export)>,
    /// The install names of re-exported libraries. After loading, only those that could not be found remain.
    pub reexports: Vec<Box<[u8]>>,
    /// Whether the library was not given to the link, so that it is loaded only if something binds to it.
    pub is_implied: bool,
}

impl Dylib {
    pub fn new(install_name: &[u8], current_version: Version, compatibility_version: Version) -> Self {
        Self { install_name: install_name.into(), current_version, compatibility_version, ..Self::default() }
    }
}
