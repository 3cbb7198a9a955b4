//! What a shrink did: by pass, by section and by function.

use std::collections::BTreeMap;

use rayon::prelude::*;
use serde::Serialize;

use super::Preset;
use super::sizes::{Change, Dropped};
use crate::addr::Addr;
use crate::error::Result;
use crate::read::{Image, Names};
use crate::remap::AddressMap;
use crate::shrink::model::module::Module;
use crate::shrink::model::reason::Reason;
use crate::text::demangle;

/// The bytes of code that each pass saved.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Savings {
    /// By folding equal functions, less their thunks.
    pub fold: i64,
    /// By deleting instructions.
    pub delete: i64,
    /// By outlining; for the whole image, less the bodies.
    pub outline: i64,
}

/// A function, or a block of assembly, that changed or was held rigid.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Function {
    /// Its demangled name, if it has a symbol.
    pub name: Option<String>,
    /// The address in the input.
    pub address: Addr,
    /// Where its symbol is in the output.
    pub new_address: Addr,
    /// The function's size in bytes.
    pub size: Change,
    /// The bytes that each pass saved in the function.
    pub saved: Savings,
    /// Why the function is held rigid, if it is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rigid: Option<Reason>,
    /// The address in the input of the equal function that stays.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub folded_into: Option<Addr>,
}

/// The code held rigid for one reason.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Held {
    /// The number of functions and blocks of assembly.
    pub pieces: usize,
    /// Their total size.
    pub bytes: u64,
}

/// What was done to the arm64 slice of a file.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The preset that was asked for.
    pub preset: Preset,
    /// The whole file, other slices included.
    pub file: Change,
    /// The whole file less the slice's debug map, which `strip` removes before the file is shipped.
    pub shipped: Change,
    /// The deflated size of what `shipped` counts, in blocks of 256 KiB. A large file is measured only on request.
    pub compressed: Option<Change>,
    /// The bytes between sections, and up to the end of each segment's last page.
    pub slack: Change,
    /// The passes that were asked for, and that the result does not have.
    pub dropped: Vec<Dropped>,
    /// The sections of instructions.
    pub code: Change,
    /// The pages of 16 KiB that the segments lost.
    pub pages_saved: u64,
    /// The savings of each pass. With `padding_saved`, they add up to the change in `code`.
    pub saved: Savings,
    /// The change in padding between functions.
    pub padding_saved: i64,
    /// The sections that changed size, and `__LINKEDIT` less the debug map.
    pub sections: BTreeMap<String, Change>,
    /// The symbols that were stripped, those of the debug map included.
    pub stripped: usize,
    /// The bytes of the result's local symbols and their names, which is about what stripping would save.
    pub local_symbols: u64,
    /// Functions folded into another.
    pub folded: usize,
    /// Folded functions that left a branch in their place.
    pub thunks: usize,
    /// Constants folded into another.
    pub folded_constants: usize,
    /// The bytes that folding constants saved.
    pub constants_saved: u64,
    /// Jump tables that were rewritten.
    pub jump_tables: usize,
    /// FDEs replaced by compact encodings.
    pub converted_fdes: usize,
    /// Whether any function changed places with another.
    pub reordered: bool,
    /// Outlined bodies.
    pub bodies: usize,
    /// Names in the hot list that the image lacks.
    pub unknown_hot_names: Vec<String>,
    /// Names in the order file that the image lacks.
    pub unknown_ordered_names: Vec<String>,
    /// What was held rigid.
    pub rigid: BTreeMap<Reason, Held>,
    /// The functions that changed or were held rigid, ascending by address.
    pub functions: Vec<Function>,
}

/// The size of each atom after deleting, and after outlining.
pub(super) struct Stages {
    pub deleted: Vec<u64>,
    pub outlined: Vec<u64>,
}

impl Report {
    /// Adds what the passes did to each atom.
    pub(super) fn add_functions(
        &mut self,
        old: &Image,
        module: &Module,
        stages: &Stages,
        map: &AddressMap,
    ) -> Result<()> {
        let names = Names::new(old)?;
        let functions = module.atoms.par_iter().enumerate().filter_map(|(index, atom)| {
            let (address, size) = (atom.range.start, Change { before: atom.len(), after: module.size_of(atom) });
            let outline = stages.deleted[index] as i64 - stages.outlined[index] as i64;
            let fold = if atom.survivor.is_some() { size.saved() } else { 0 };
            (size.saved() != 0 || atom.is_rigid()).then(|| Function {
                name: names
                    .covering(address)
                    .filter(|name| name.0 == address)
                    .map(|name| demangle(name.1).into_owned()),
                address,
                new_address: map.address(address),
                size,
                saved: Savings { fold, delete: size.saved() - fold - outline, outline },
                rigid: atom.reasons.first(),
                folded_into: atom.survivor.map(|survivor| module.atoms[survivor].range.start),
            })
        });
        self.functions = functions.collect();
        self.saved.outline = -(module.outlined.size() as i64);
        for function in &self.functions {
            self.saved.fold += function.saved.fold;
            self.saved.delete += function.saved.delete;
            self.saved.outline += function.saved.outline;
            self.folded += usize::from(function.folded_into.is_some());
            self.thunks += usize::from(function.folded_into.is_some() && function.size.after > 0);
            if let Some(reason) = function.rigid {
                let held = self.rigid.entry(reason).or_default();
                (held.pieces, held.bytes) = (held.pieces + 1, held.bytes + function.size.before);
            }
        }
        (self.folded_constants, self.constants_saved) = (module.data.folded_count(), module.data.saved());
        let mut tables: Vec<_> = module.tables.iter().map(|table| table.place).collect();
        tables.sort_unstable();
        tables.dedup();
        (self.jump_tables, self.bodies) = (tables.len(), module.outlined.body_count());
        Ok(())
    }

    /// Adds the sizes that the two images show.
    pub(super) fn add_sections(&mut self, old: &Image, new: &Image) {
        for (old, new) in old.sections.iter().zip(&new.sections) {
            if old.is_code() {
                self.code = Change { before: self.code.before + old.size, after: self.code.after + new.size };
            }
            if old.size != new.size {
                self.sections.insert(old.full_name(), Change { before: old.size, after: new.size });
            }
        }
        let [before, after] = [old, new].map(|image| image.segments.last().map_or(0, |last| last.data.len() as u64));
        self.sections.insert("__LINKEDIT".into(), Change { before, after });
        self.padding_saved = self.code.saved() - self.saved.fold - self.saved.delete - self.saved.outline;
    }
}
