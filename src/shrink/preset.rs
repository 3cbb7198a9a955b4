//! Which passes run: a preset's choice, with each pass that the options turn on or off.

use serde::Serialize;

use super::Options;
use super::passes::outline::Outlining;

/// What to make smallest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Preset {
    /// Every saving that executes nothing more on a path that does not throw, panic or trap.
    #[default]
    Plain,
    /// The deflated file. It is never larger than the plain one.
    Download,
    /// The file.
    Disk,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Passes {
    pub delete: bool,
    pub fold: bool,
    pub fold_constants: bool,
    pub compact_unwind: bool,
    pub compress_order: bool,
    pub outlining: Outlining,
}

impl Passes {
    pub fn of(preset: Preset, options: &Options) -> Self {
        let outlining = match preset {
            _ if options.no_outline => Outlining::None,
            _ if options.outline => Outlining::All,
            Preset::Plain => Outlining::Cold,
            Preset::Download => Outlining::Long,
            Preset::Disk => Outlining::All,
        };
        Self {
            delete: !options.no_delete,
            fold: !options.no_fold,
            fold_constants: !options.no_fold && !options.no_fold_constants,
            compact_unwind: (options.compact_unwind || preset != Preset::Plain) && !options.no_compact_unwind,
            compress_order: (options.compress_order || preset == Preset::Download) && !options.no_compress_order,
            outlining,
        }
    }
}
