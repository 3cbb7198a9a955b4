//! Makes an image smaller by deleting code and moving everything that refers to code.
//!
//! A linked image does not say what its numbers mean. So it is *lifted* into a model, in which code is
//! cut into atoms that can move and each reference names its target by its old address. The passes
//! edit that model, `layout` gives everything a new address, and `assemble` writes the file. What
//! is not fully understood moves whole. `docs/shrink-reference.md` has the exact rules.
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
mod debug_map;
mod files;
mod lift;
mod lower;
mod model;
mod passes;
mod pipeline;
mod place;
mod preset;
mod report;
mod sizes;
mod slices;
mod strip;
mod symbol_list;

pub use self::files::{Dsym, Job, Outcome};
pub(crate) use self::files::{Dwarf, has_dsym, make_dsym, remove_debug_object, rewrite_dwarf, shrink_file};
pub use self::model::reason::Reason;
use self::pipeline::Pipeline;
use self::preset::Passes;
pub use self::preset::Preset;
pub use self::report::{Function, Held, Report, Savings};
use self::sizes::Sizes;
pub use self::sizes::{Change, Dropped};
pub(crate) use self::sizes::{DEFLATE_BLOCK, deflated_size};
pub(crate) use self::slices::arm64_slice;
pub(crate) use self::strip::{Stripping, stripped};
pub use self::symbol_list::{HotList, SymbolList};
use crate::addr::Addr;
use crate::certificate::Certificate;
use crate::emit::with_slice;
use crate::error::{Context, Refusal, Result};
use crate::optimize::Exclusion;
use crate::preserve::{self, Preserved, Source};
use crate::read::Image;
use crate::read::signature::Signature;
use crate::remap::AddressMap;
use crate::sign::{self, Fresh};
use crate::timing::timed;
use crate::verify;

/// How to shrink.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Where to find the link's relocation targets. `None` is the caller's promise that the image
    /// is the output of C, C++ and Rust compilers, with no assembly that keeps offsets to code outside `__text`.
    pub source: Option<Source>,
    /// The choice of passes, which the other fields then adjust.
    pub preset: Preset,
    /// Delete no instruction.
    pub no_delete: bool,
    /// Keep equal functions apart, and equal constants.
    pub no_fold: bool,
    /// Keep equal constants apart.
    pub no_fold_constants: bool,
    /// The functions that go first, in this order.
    pub order: SymbolList,
    /// Put similar functions side by side, after those of `order`.
    pub compress_order: bool,
    /// Do not put similar functions side by side, even if the preset would.
    pub no_compress_order: bool,
    /// The bytes to keep free after the load commands, as with `-headerpad`, but no more than the input has.
    pub header_pad: u64,
    /// Replace the FDEs of standard frames by compact encodings.
    pub compact_unwind: bool,
    /// Keep the FDEs, even if the preset would not.
    pub no_compact_unwind: bool,
    /// Keep one copy of each repeated sequence of instructions, in hot code too.
    pub outline: bool,
    /// Outline nothing, not even cold code.
    pub no_outline: bool,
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
    pub certificate: Certificate,
    /// The certificate's mapping, in a form that is quick to look up.
    pub(crate) map: AddressMap,
    added_symbols: Vec<(&'static [u8], Addr)>,
}

/// Shrinks the arm64 slice of a Mach-O file, thin or fat.
pub fn shrink(data: &[u8], options: &Options) -> Result<Shrunk> {
    Ok(shrink_and_stage(data, options, None, |_| ())?.0)
}

/// As [`shrink`], but also calls `stage` on the result while that is being verified. So `stage` must commit nothing,
/// and the report that it sees lacks the file sizes. If `debug_object` is given, the result gets a debug map that
/// names it.
fn shrink_and_stage<T: Send>(
    data: &[u8],
    options: &Options,
    debug_object: Option<&[u8]>,
    stage: impl Fn(&Shrunk) -> T + Sync,
) -> Result<(Shrunk, T)> {
    let (index, image) = slices::arm64_slice(data)?;
    let signature = Signature::read(&image)?;
    let fresh = signature.as_ref().map(|old| Fresh::replacing(old, options.resign)).transpose()?;
    let check_input =
        || signature.iter().try_for_each(|signature| timed("check signature", || sign::check(image.data, signature)));
    let load = || {
        timed("admit", || admit::admit(&image)).refusing(Refusal::Layout)?;
        match &options.source {
            Some(source) => timed("read objects", || Preserved::load(&image, source)).map(Some),
            None => admit::admit_without_objects(&image).refusing(Refusal::NeedsObjects).map(|()| None),
        }
    };
    // Damage explains any other failure, so it is reported first.
    let (preserved, intact) = rayon::join(load, check_input);
    let preserved = intact.and(preserved.refusing(Refusal::Code))?;
    // What a linker or `optimize` has rewritten relies on distances that are about to change.
    let rewrites = preserved.as_ref().map_or(&[][..], |preserved| &preserved.rewrites);
    let restored = preserve::restore(&image, rewrites);
    let (linked, preserved) = (Image::parse(&restored)?, preserved.as_ref());

    let (passes, mut unconfirmed) = (Passes::of(options.preset, options), Vec::new());
    loop {
        let pipeline = Pipeline {
            image: &linked,
            preserved,
            signature: fresh.as_ref(),
            options,
            passes,
            unconfirmed: &unconfirmed,
        };
        let mut shrunk = pipeline.run().refusing(Refusal::Code)?;
        if options.strip {
            timed("strip", || strip::strip(&image, &mut shrunk, fresh.as_ref()))?;
        } else if let Some(object) = debug_object {
            shrunk.bytes = debug_map::add(&image, &shrunk, object, fresh.as_ref())?;
        }
        shrunk.bytes = with_slice(data, index, shrunk.bytes)?;
        let (_, after) = slices::arm64_slice(&shrunk.bytes)?;
        shrunk.certificate.uuids = image.uuid().zip(after.uuid()).map(|(old, new)| [old, new].map(u128::from_be_bytes));
        shrunk.certificate.restored = rewrites.to_vec();
        shrunk.report.add_sections(&image, &after);
        let measure = || timed("measure", || Sizes::measure(data, &shrunk.bytes, options.compressed_size));
        let check = || timed("verify", || verify::check_shrunk(&linked, &after, preserved, &shrunk.certificate));
        let (checked, (staged, sizes)) = rayon::join(check, || (timed("write", || stage(&shrunk)), measure()));

        // With no objects, a rewrite stays only if the verifier proves it too, as in `optimize`.
        let (checked, known) = (checked?, unconfirmed.len());
        let doubted = checked.regions.iter().filter(|region| region.verdict().passes(false));
        unconfirmed.extend(
            doubted.map(|region| shrunk.map.fold_of(region.addr()).map_or(region.addr(), |fold| fold.survivor)),
        );
        unconfirmed.sort_unstable();
        unconfirmed.dedup();
        if unconfirmed.len() == known {
            checked.require(&linked, preserved.is_none())?;
            shrunk.report.add_sizes(sizes?);
            return Ok((shrunk, staged));
        }
    }
}
