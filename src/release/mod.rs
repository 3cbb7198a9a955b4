//! Optimising and shrinking as a step of a release: on files, folders, bundles and archives, or around a link.
//!
//! ```
//! use macho_opt::release::{Job, optimize_paths};
//!
//! # let folder = tempfile::tempdir()?;
//! std::fs::copy("testdata/sample/lld-nohints", folder.path().join("tool"))?;
//! let summary = optimize_paths(&[folder.path().into()], &Job::default(), &|_progress| ())?;
//! assert_eq!((summary.changed(), summary.errors().count()), (1, 0));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod archive;
mod dsyms;
mod file_kind;
mod find;
mod glob;
mod inspect;
mod link;
mod optimize;
mod place;
mod seal;
mod shrink;
mod sources;
mod step;
mod summary;
mod unsupported;
mod walk;

pub(crate) use self::dsyms::dwarf_files;
pub use self::glob::Glob;
pub(crate) use self::inspect::{Contents, map_files};
pub use self::inspect::{for_each_image, for_each_pair, holds_images};
pub use self::link::{Link, StandIn, implied_link_command};
pub use self::optimize::{Job, optimize_paths};
pub use self::shrink::{shrink_path, shrink_paths};
pub use self::sources::Sources;
pub use self::step::Progress;
pub use self::summary::{ArchiveSize, Entry, Summary};
pub use self::unsupported::open_macho;
