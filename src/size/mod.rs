//! Where the bytes of a release are, what could go, and what changed since another build.
//!
//! [`measure`] gives every byte to an owner: a symbol, with its constants, unwind entries, fixups
//! and name, or else a row such as `[padding]`. Each [`View`] sums those owners in its own way.
//! A [`Report`] adds a [`Comparison`] and a [`Gate`], and writes the four formats.
//!
//! ```
//! use macho_opt::size::{Gate, Options, Report, View, measure};
//!
//! let sizes = measure("testdata/sample/lld-nohints".as_ref(), &Options::default())?;
//! let sections = sizes.table(View::Section, usize::MAX).rows;
//! assert_eq!(sections.iter().map(|row| row.size.installed).sum::<u64>(), 51_856);
//!
//! let report = Report::new(sizes, None, &Gate { budget: Some(50_000), ..Gate::default() });
//! assert!(!report.passed());
//! report.write_markdown(&mut std::io::stdout())?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod advice;
mod amount;
mod compare;
mod download;
mod dsyms;
mod gate;
mod image;
mod measure;
mod model;
mod names;
mod report;
mod savings;
mod sentence;
mod snapshot;
mod table;

pub use self::amount::{Bytes, Growth};
pub use self::compare::{Comparison, Difference};
pub use self::dsyms::Dsyms;
pub use self::gate::Gate;
pub use self::measure::{Options, compare, measure};
pub(crate) use self::measure::{file_name, measure_input};
pub use self::model::{Size, Sizes};
pub use self::report::Report;
pub(crate) use self::report::Rewrites;
pub use self::snapshot::Snapshot;
pub use self::table::{Row, Table, View};
