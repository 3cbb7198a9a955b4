//! Makes an image smaller by deleting code and moving everything that refers to code.
//!
//! A linked image does not say what its numbers mean, so the work is in moving as little as
//! possible. All that follows `__text` moves as one block by whole pages, which keeps every distance
//! between data. Within `__text`, only functions that are fully understood change inside; the others
//! move whole. `docs/shrink.md` has the exact rules.
//!
//! The passes (`fold`, `delete`, `outline`) only edit a `Program`, in old addresses. `layout` then
//! makes the old-to-new map, and `assemble` has every holder of an address rewrite itself through it.
//!
//! ```
//! use macho_opt::preserve::Source;
//! use macho_opt::shrink::{Options, shrink};
//!
//! let image = std::fs::read("testdata/shrink/program")?;
//! let source = Some(Source::Map("testdata/shrink/program.map".into()));
//! let shrunk = shrink(&image, &Options { source, ..Options::default() })?;
//! assert!(shrunk.report.folded > 0 && shrunk.bytes.len() < image.len());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod admit;
mod assemble;
mod code;
mod debug_map;
mod delete;
mod encode;
mod files;
mod fold;
mod frames;
mod graph;
mod holders;
mod hot;
mod jump_tables;
mod layout;
mod op;
mod outline;
mod pages;
mod pieces;
mod program;
mod report;
mod scan;
mod sizes;
mod slices;
mod suspects;
mod symbols;

use self::assemble::Parts;
use self::delete::Optimiser;
pub use self::files::{Dsym, Job, Outcome};
pub(crate) use self::files::{has_dsym, make_dsym, remove_debug_object, rewrite_dwarf, shrink_file};
use self::holders::Holders;
pub use self::hot::HotList;
use self::program::Program;
use self::report::Stages;
pub use self::report::{Function, Held, Reason, Report, Savings};
use self::sizes::Sizes;
pub(crate) use self::sizes::deflated_size;
pub use self::sizes::{Change, Dropped};
pub(crate) use self::slices::arm64_slice;
use crate::addr::Addr;
use crate::error::{Context, Refusal, Result, bail};
use crate::optimize::{Exclusion, resolve_exclusions};
use crate::preserve::{Preserved, Source};
use crate::read::signature::Signature;
use crate::read::{self, Image, Section};
use crate::remap::{AddressMap, Unwind};
use crate::sign::{self, Fresh};
use crate::verify;

/// How to shrink.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Where to find the link's relocation targets. `None` is the caller's promise that the image
    /// is nothing but the output of C, C++ and Rust compilers.
    pub source: Option<Source>,
    /// Keep equal functions apart.
    pub no_fold: bool,
    /// Replace the FDEs of standard frames by compact encodings.
    pub compact_unwind: bool,
    /// Keep one copy of each repeated sequence of instructions.
    pub outline: bool,
    /// The functions that outlining leaves alone.
    pub hot: HotList,
    /// Code to hold rigid: it moves whole, and is neither edited nor folded.
    pub exclude: Vec<Exclusion>,
    /// Drop the debug map and the local symbols, as `strip -x` does. A dSYM keeps their names.
    pub strip: bool,
    /// Replace a signature made with an identity by an ad-hoc one, instead of refusing the image.
    pub resign: bool,
    /// Measure the compressed size even of a large file.
    pub compressed_size: bool,
}

/// A shrunk file that has not been written anywhere yet.
pub struct Shrunk {
    /// The new bytes, verified and signed.
    pub bytes: Vec<u8>,
    /// What was done.
    pub report: Report,
    /// Where each address of the arm64 slice went.
    pub(crate) map: AddressMap,
    added_symbols: Vec<(&'static [u8], Addr)>,
}

/// Shrinks the arm64 slice of a Mach-O file, thin or fat.
pub fn shrink(data: &[u8], options: &Options) -> Result<Shrunk> {
    Ok(shrink_and_stage(data, options, None, |_| ())?.0)
}

/// As [`shrink`], and also what `stage` made of the result while that was being verified. So `stage`
/// must commit nothing. It does not see the sizes of the files. The result has a debug map if a
/// `debug_object` is named for it.
fn shrink_and_stage<T: Send>(
    data: &[u8],
    options: &Options,
    debug_object: Option<&[u8]>,
    stage: impl FnOnce(&Shrunk) -> T + Send,
) -> Result<(Shrunk, T)> {
    let (index, image) = slices::arm64_slice(data)?;
    let signature = Signature::read(&image)?;
    let fresh = signature.as_ref().map(|old| Fresh::replacing(old, options.resign)).transpose()?;
    let check_input = || signature.iter().try_for_each(|signature| sign::check(image.data, signature));
    // Damage explains any other failure, so it is reported first.
    let (shrunk, intact) = rayon::join(|| shrink_image(&image, fresh.as_ref(), options), check_input);
    let (mut shrunk, preserved) = intact.and(shrunk.refusing(Refusal::Code))?;
    if options.strip {
        symbols::strip(&image, &mut shrunk, fresh.as_ref())?;
    } else if let Some(object) = debug_object {
        shrunk.bytes = debug_map::add(&image, &shrunk, object, fresh.as_ref())?;
    }
    shrunk.bytes = slices::with_slice(data, index, shrunk.bytes)?;

    let (_, after) = slices::arm64_slice(&shrunk.bytes)?;
    shrunk.report.add_sections(&image, &after);
    let measure = || Sizes::measure(data, &shrunk.bytes, options.compressed_size);
    let (verified, (staged, sizes)) =
        rayon::join(|| verify::require_shrunk(&image, &after, preserved.as_ref()), || (stage(&shrunk), measure()));
    verified?;
    shrunk.report.add_sizes(sizes?);
    Ok((shrunk, staged))
}

/// The new slice, not yet verified, and the targets that were loaded for it.
fn shrink_image<'a>(
    image: &'a Image<'a>,
    signature: Option<&Fresh>,
    options: &Options,
) -> Result<(Shrunk, Option<Preserved>)> {
    let text = admit::admit(image).refusing(Refusal::Layout)?;
    if options.source.is_none() {
        admit::admit_without_objects(image, text).refusing(Refusal::NeedsObjects)?;
    }
    let load = || options.source.as_ref().map(|source| Preserved::load(image, source)).transpose();
    let read_tables = || (Holders::read(image), Unwind::read(image), read::Code::new(image));
    let (preserved, (holders, unwind, functions)) = rayon::join(load, read_tables);
    let (preserved, mut holders, mut unwind, functions) = (preserved?, holders?, unwind?, &functions?);
    preserved.iter().for_each(|preserved| holders.add_differences(preserved));
    let converted_fdes = if options.compact_unwind { unwind.compact_fdes() } else { 0 };

    let inputs = Inputs { image, text, functions, preserved: preserved.as_ref(), holders: &holders, unwind: &unwind };
    let shrunk = match inputs.compact(signature, options)? {
        Some(shrunk) => Some(shrunk),
        // Code that is aligned to a page can swallow all that outlining frees, and leave no room for the bodies.
        None if options.outline => {
            let mut shrunk = inputs.compact(signature, &Options { outline: false, ..options.clone() })?;
            let dropped = Dropped::new("outline", "aligned code leaves no room for the outlined bodies");
            shrunk.iter_mut().for_each(|shrunk| shrunk.report.dropped.push(dropped.clone()));
            shrunk
        }
        None => None,
    };
    let Some(mut shrunk) = shrunk else { bail!(Refused, "its code would grow") };
    shrunk.report.converted_fdes = converted_fdes;
    Ok((shrunk, preserved))
}

/// All that is read of one image.
#[derive(Clone, Copy)]
struct Inputs<'a> {
    image: &'a Image<'a>,
    text: &'a Section<'a>,
    functions: &'a read::Code<'a>,
    preserved: Option<&'a Preserved>,
    holders: &'a Holders<'a>,
    unwind: &'a Unwind<'a>,
}

impl<'a> Inputs<'a> {
    /// `None` if the result does not fit.
    fn compact(self, signature: Option<&Fresh>, options: &Options) -> Result<Option<Shrunk>> {
        let Self { image, holders, unwind, .. } = self;
        let mut report = Report::default();
        let mut program = self.fold_and_delete(options)?;
        let deleted = program.sizes();
        if options.outline {
            let hot;
            (hot, report.unknown_hot_names) = options.hot.find(image, &program.pieces)?;
            outline::outline(&mut program, unwind, image.base(), &hot);
        }
        let stages = Stages { outlined: if options.outline { program.sizes() } else { deleted.clone() }, deleted };

        let Some((layout, frames)) = frames::lay_out(image, unwind, &mut program)? else {
            return Ok(None);
        };
        let parts = Parts { image, program: &program, holders, layout: &layout, frames: &frames, signature };
        let (bytes, reported) =
            rayon::join(|| parts.assemble(), || report.add_functions(image, &program, &stages, &layout.map));
        let (bytes, added_symbols) = (reported.and(bytes)?, parts.added_symbols());
        report.pages_saved = (layout.shift + layout.cut) / admit::PAGE;
        Ok(Some(Shrunk { bytes, report, map: layout.map, added_symbols }))
    }

    fn fold_and_delete(self, options: &Options) -> Result<Program<'a>> {
        let Self { image, text, functions, preserved, holders, unwind } = self;
        let (program, optimiser) = rayon::join(
            || Program::read(image, text, holders, unwind, preserved),
            || Optimiser::new(image, functions, &holders.fixups, preserved),
        );
        let (mut program, optimiser) = (program?, optimiser?);
        for range in resolve_exclusions(&options.exclude, image, functions)? {
            program.pieces.overlapping(&range).for_each(|piece| piece.hold(Reason::Excluded));
        }
        optimiser.protect(&mut program)?;
        if !options.no_fold {
            fold::fold(&mut program, unwind);
        }
        let plan = optimiser.plan(&program);
        delete::apply(&mut program, &plan, preserved)?;
        Ok(program)
    }
}
