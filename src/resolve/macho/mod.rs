//! Lays out and links Mach-O objects, for arm64 and x86-64.
//!
//! Each phase borrows what the earlier ones made, and works on the objects in parallel:
//!
//! 1. [`inputs`] sorts the files. [`libraries`] and [`tbd`] read what each [`dylib`] exports.
//! 2. [`mod@link`] cuts objects into atoms ([`mod@unit`], [`frames`]) and resolves names ([`globals`]).
//!    [`objc`] adds an object of its own.
//! 3. [`live`] drops what is not needed, and [`needs`] finds the stubs, slots and pointers.
//! 4. [`sections`], [`layout`] and [`thunk_search`] give everything an address.
//! 5. [`relocate`] fills in each field, for a [`listing`] or for an [`image`] with its tables.

mod code_tables;
mod commands;
mod debug_map;
mod diagnose;
mod dylib;
mod fixups;
mod frames;
mod globals;
mod hints;
mod image;
mod inputs;
mod layout;
mod libraries;
mod link;
mod listing;
mod live;
mod map;
mod needs;
mod objc;
mod reference;
mod relocate;
mod sections;
mod segments;
mod settings;
mod stubs;
mod symtab;
mod target;
mod tbd;
mod templates;
#[cfg(test)]
mod tests;
mod thunk_search;
mod thunks;
mod unit;

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::OnceLock;

use self::inputs::Inputs;
use self::layout::MachOLayout;
use self::link::MachOLink;
use self::needs::Needs;
use self::settings::{Product, Settings};
use self::target::Target;
use super::{Arch, Fixups, InputFile, Linked, Listing, Options};
use crate::addr::Addr;
use crate::error::{Result, bail};
use crate::sign::Fresh;
use crate::timing::timed;
use crate::write::{self, Like, Staged};

/// The kernel wants all addresses below this unmapped in an arm64 program.
const PROGRAM_BASE: Addr = Addr(1 << 32);
/// No Apple system maps an image above this.
const MAX_IMAGE_BASE: Addr = Addr(1 << 47);

pub(super) fn list(files: &[InputFile], options: &Options, show: impl FnOnce(&Listing) -> Result<()>) -> Result<()> {
    with_layout(files, options, Product::Listing, |layout| {
        thunk_search::place_with_thunks(layout)?;
        show(&Listing::new(layout.runs.len(), &|run, visit| listing::entries(layout, run, visit))?)
    })
}

pub(super) fn link(files: Vec<InputFile>, out: &Path, options: &Options) -> Result<Linked> {
    let product = if options.dylib {
        Product::Dylib {
            install_name: options.install_name.as_ref().map_or(out.as_os_str().as_bytes(), String::as_bytes),
        }
    } else {
        Product::Executable { entry: options.entry.as_deref().unwrap_or("_main").as_bytes() }
    };
    let signature = Fresh::linker(out.file_name().unwrap_or_default().as_bytes());
    let (relocated, map, linked) = with_layout(&files, options, product, |layout| {
        let (relocated, mut map) = (timed("relocate", || image::build(layout, &signature))?, Vec::new());
        if options.map.is_some() {
            map::write(layout, out, &mut map)?;
        }
        Ok((relocated, map, summary(layout)))
    })?;
    // Unmapping the inputs frees their memory just as the optimiser starts to need its own.
    let close = || files.into_iter().try_for_each(|file| file.data.check_unchanged());
    let (unchanged, finished) = rayon::join(close, || relocated.finish());
    let (image, hints) = unchanged.and(finished)?;
    let mut outputs = vec![timed("sign and write", || {
        Staged::while_finishing(out, Like::Program, &image, || signature.sign_with_new_uuid(&image))
    })?];
    if let Some(path) = &options.map {
        outputs.push(Staged::bytes(path, Like::Data, &map)?);
    }
    let bytes = image.len() as u64;
    rayon::join(|| write::commit_all(outputs), || drop(image)).0?;
    Ok(Linked { bytes, removed: hints.removed, notes: hints.notes, ..linked })
}

fn summary(layout: &MachOLayout) -> Linked {
    Linked {
        objects: layout.link.units.iter().filter(|unit| !unit.origin.is_linker()).count(),
        relocations: layout.needs.relocations,
        got_slots: layout.needs.got.entries.len(),
        stubs: layout.needs.stubs.entries.len(),
        thunks: layout.thunks.all.len(),
        ..Linked::default()
    }
}

/// Runs the phases that a listing and an image share, and passes `finish` a layout that is ready to be placed.
fn with_layout<T>(
    files: &[InputFile],
    options: &Options,
    product: Product,
    finish: impl FnOnce(&mut MachOLayout) -> Result<T>,
) -> Result<T> {
    let named: Vec<_> = files.iter().map(|file| (file.path, &file.data[..])).collect();
    let Inputs { target, objects, dylibs } = timed("read objects", || Inputs::sort(&named, options.arch))?;
    let own_object = OnceLock::new();
    let mut link = timed("resolve symbols", || {
        MachOLink::gather(objects, &dylibs, &own_object, settings(options, product, target)?)
    })?;
    diagnose::duplicates(&link)?;
    if link.settings.is_image() {
        timed("dead strip", || live::drop_unneeded(&mut link))?;
    }
    let (merged, needs) =
        timed("scan relocations", || rayon::join(|| live::equal_literals(&link.units), || Needs::scan(&link)));
    let needs = needs?;
    live::mark_merged(&mut link.units, &merged);
    if options.fixups.is_none() && link.settings.is_chained && !needs.pointers_are_aligned(&link) {
        return with_layout(files, &Options { fixups: Some(Fixups::Opcodes), ..options.clone() }, product, finish);
    }
    finish(&mut timed("lay out", || MachOLayout::new(&link, &needs, &merged))?)
}

fn settings<'a>(options: &'a Options, product: Product<'a>, target: Target) -> Result<Settings<'a>> {
    let is_dylib = matches!(product, Product::Dylib { .. });
    let base = options.base.unwrap_or(if is_dylib { Addr(0) } else { PROGRAM_BASE });
    let page = target.arch.page_size();
    let lowest = match (product, target.arch) {
        (Product::Executable { .. }, Arch::Arm64) => PROGRAM_BASE,
        (Product::Executable { .. }, Arch::X86_64) => Addr(page),
        _ => Addr(0),
    };
    if product != Product::Listing && (!base.0.is_multiple_of(page) || !(lowest..MAX_IMAGE_BASE).contains(&base)) {
        bail!(
            Refused,
            "--base {base}: this image must start at a multiple of {page:#x} from {lowest} to {MAX_IMAGE_BASE}"
        );
    }
    if product == Product::Listing && options.dead_strip {
        bail!(Refused, "--dead-strip applies only with -o: a listing shows every relocation");
    }
    let loads_chains = target.deployment.is_as_new_as_macos(11);
    let bytes = |texts: &'a [String]| texts.iter().map(String::as_bytes).collect();
    Ok(Settings {
        target,
        product,
        base,
        is_chained: product == Product::Listing
            || options.fixups.map_or(loads_chains, |fixups| fixups == Fixups::Chained),
        dead_strip: options.dead_strip,
        defines: options.defines.iter().map(|(name, addr)| (name.as_bytes(), addr.0)).collect(),
        left_to_dyld: bytes(&options.allow_undefined),
        rpaths: bytes(&options.rpaths),
    })
}
