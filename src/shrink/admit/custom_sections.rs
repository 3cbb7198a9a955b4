//! The segments and sections that ordinary compiler output does not have.
//!
//! Nothing tells what their bytes mean. So such a section is accepted only if nothing suggests that it is found by
//! file offset and, without the objects, only if nothing in it can be read as an offset to code. Tables of pointers,
//! such as `linkme` makes, pass: dyld's fixups list those.

use std::io;
use std::ops::Range;

use flate2::bufread::ZlibDecoder;
use goblin::mach::constants::{S_COALESCED, S_REGULAR};
use memchr::memmem;

use crate::addr::Addr;
use crate::arm64::Insn;
use crate::error::{Result, bail};
use crate::read::runtime::Fixups;
use crate::read::{Image, Section, function_starts};
use crate::shrink::model::code::addresses;

const USUAL_SEGMENTS: [&[u8]; 4] = [b"__TEXT", b"__DATA", b"__DATA_CONST", b"__DATA_DIRTY"];
/// The names of the usual sections whose type does not tell what they hold.
const USUAL_SECTIONS: &[&[u8]] = &[
    b"__const",
    b"__const_coal",
    b"__data",
    b"__datacoal_nt",
    b"__static_data",
    b"__literals",
    b"__ustring",
    b"__cfstring",
    b"__oslogstring",
    b"__info_plist",
    b"__entitlements",
    b"__ents_der",
    b"__gcc_except_tab",
    b"__unwind_info",
    b"__eh_frame",
    b"__objc_arraydata",
    b"__objc_arrayobj",
    b"__objc_catlist",
    b"__objc_classlist",
    b"__objc_classname",
    b"__objc_classrefs",
    b"__objc_const",
    b"__objc_data",
    b"__objc_dictobj",
    b"__objc_doubleobj",
    b"__objc_floatobj",
    b"__objc_imageinfo",
    b"__objc_intobj",
    b"__objc_ivar",
    b"__objc_methlist",
    b"__objc_methname",
    b"__objc_methtype",
    b"__objc_nlcatlist",
    b"__objc_nlclslist",
    b"__objc_protolist",
    b"__objc_protorefs",
    b"__objc_selrefs",
    b"__objc_superrefs",
];
/// A program needs one of these to read its own file. Each may have a suffix that starts with `$`.
const OPEN_FILES: [&[u8]; 5] = [b"_open", b"_openat", b"_fopen", b"_freopen", b"_syscall"];
/// The most that cargo-auditable's own reader inflates.
const MAX_DEPENDENCY_LIST: u64 = 8 << 20;

/// Refuses what may be a payload that is found by file offset. The objects do not tell of that.
///
/// A number may equal an offset by chance, and no flag overrides this refusal. So a section in one of the usual
/// segments is suspected only if it holds no pointer and the program opens files.
pub fn refuse_payloads(image: &Image<'_>) -> Result<()> {
    let is_swift = |section: &Section<'_>| memmem::find(section.name, b"swift").is_some();
    let mut sections: Vec<_> =
        custom(image).filter(|section| !is_swift(section) && !is_dependency_list(section)).collect();
    if sections.is_empty() {
        return Ok(());
    }
    let fixups = Fixups::parse(image)?;
    let opens_files = opens_files(&fixups);
    sections.retain(|section| !is_in_usual_segment(section) || opens_files && !has_pointer(&fixups, section.range()));
    refuse_recorded_offsets(image, &fixups, &sections)?;
    // LLVM's bitcode and coverage maps are there for tools, which find them by name.
    sections
        .retain(|section| opens_files && !is_in_usual_segment(section) && !section.segment_name.starts_with(b"__LLVM"));
    match sections.iter().find(|section| !is_found_in_memory(image, &fixups, section)) {
        Some(section) => bail!(
            Refused,
            "nothing refers to section {}, so it may be a payload that is read from the file; \
             shrink the image before it is added",
            section.full_name()
        ),
        None => Ok(()),
    }
}

/// Refuses each custom section that only the objects could vouch for.
pub fn refuse_without_objects(image: &Image<'_>) -> Result<()> {
    let sections: Vec<_> = custom(image).filter(|section| !is_dependency_list(section)).collect();
    if sections.is_empty() {
        return Ok(());
    }
    let (fixups, starts) = (Fixups::parse(image)?, function_starts(image)?);
    refuse_recorded_offsets(image, &fixups, &sections)?;
    for section in sections {
        let name = section.full_name();
        if let Some(place) = offset_to_code(image, &fixups, &starts, section) {
            bail!(
                Refused,
                "section {name} may hold an offset to code at {place}, which only the objects tell; \
                 give --map or --relocs"
            );
        }
    }
    Ok(())
}

/// Reads each number in a custom section as a self-relative offset, and gives its place and its target.
pub fn possible_distances(image: &Image<'_>, fixups: &Fixups<'_>) -> impl Iterator<Item = (Addr, Addr)> {
    let sections = custom(image).filter(|section| !is_dependency_list(section));
    let numbers = sections.flat_map(|section| numbers(section, fixups, if section.header.align < 2 { 1 } else { 4 }));
    numbers.map(|(place, number)| (place, place.offset(number.into())))
}

fn opens_files(fixups: &Fixups<'_>) -> bool {
    fixups.binds.iter().any(|bind| {
        let name = bind.import.name.split(|&byte| byte == b'$').next().unwrap_or_default();
        OPEN_FILES.contains(&name) || memmem::find(name, b"basic_filebuf").is_some()
    })
}

fn is_in_usual_segment(section: &Section<'_>) -> bool {
    USUAL_SEGMENTS.contains(&section.segment_name)
}

fn custom<'i, 'a>(image: &'i Image<'a>) -> impl Iterator<Item = &'i Section<'a>> {
    image.sections.iter().filter(|section| {
        let has_known_type = !matches!(section.kind(), S_REGULAR | S_COALESCED);
        let is_usual = is_in_usual_segment(section) && (has_known_type || USUAL_SECTIONS.contains(&section.name));
        !is_usual && !section.is_code() && !section.data.is_empty()
    })
}

/// Whether a section is cargo-auditable's list. The list is compressed, so some of its words would lead to code by
/// chance.
fn is_dependency_list(section: &Section<'_>) -> bool {
    let mut stream = io::Read::take(ZlibDecoder::new(section.data), MAX_DEPENDENCY_LIST);
    section.name == b".dep-v0"
        && io::copy(&mut stream, &mut io::sink()).is_ok()
        && stream.get_ref().get_ref().iter().all(|&byte| byte == 0)
}

/// The 32-bit numbers at every `step` bytes of a section, with their places. Pointers are left out.
/// A 64-bit offset shows as its lower half.
fn numbers(section: &Section<'_>, fixups: &Fixups<'_>, step: usize) -> impl Iterator<Item = (Addr, i32)> {
    let windows = section.data.array_windows().enumerate().step_by(step);
    windows
        .map(|(offset, &bytes)| (section.addr + offset as u64, i32::from_le_bytes(bytes)))
        .filter(|&(place, number)| number != 0 && !has_pointer(fixups, place..place + 4))
}

/// Whether any byte of `range` belongs to a pointer.
fn has_pointer(fixups: &Fixups<'_>, range: Range<Addr>) -> bool {
    let reach = range.start.offset(-7)..range.end;
    let rebase = fixups.rebases.get(fixups.rebases.partition_point(|rebase| rebase.place < reach.start));
    let bind = fixups.binds.get(fixups.binds.partition_point(|bind| bind.place < reach.start));
    rebase.is_some_and(|rebase| rebase.place < reach.end) || bind.is_some_and(|bind| bind.place < reach.end)
}

/// The place of a number that leads to code, if it counts from its own place, its section or the header.
fn offset_to_code(image: &Image<'_>, fixups: &Fixups<'_>, starts: &[Addr], section: &Section<'_>) -> Option<Addr> {
    let code: Vec<_> = image.sections.iter().filter(|section| section.is_code()).map(Section::range).collect();
    let is_code = |addr: Addr| code.iter().any(|range| range.contains(&addr));
    let step = if section.header.align < 2 { 1 } else { 4 };
    let found = numbers(section, fixups, step).find(|&(place, number)| {
        let from = |origin: Addr| origin.offset(number.into());
        // Short strings and small numbers often look like an offset from the header. So an unaligned number counts
        // only if it leads to a function start.
        let from_header = number % 4 == 0 && is_code(from(image.base()));
        let is_aligned = (place - section.addr) % 4 == 0;
        is_code(from(place))
            || is_code(from(section.addr))
            || from_header && (is_aligned || starts.binary_search(&from(image.base())).is_ok())
    });
    // Any small number leads into `__text` from its start. A whole table of function starts is no accident.
    let is_start = |(_, number): (Addr, i32)| starts.binary_search(&code[0].start.offset(number.into())).is_ok();
    let is_table = || numbers(section, fixups, 4).count() >= 2 && numbers(section, fixups, 4).all(is_start);
    found.map(|(place, _)| place).or_else(|| is_table().then_some(section.addr))
}

/// Refuses an image whose data holds the file offset of one of `sections`.
fn refuse_recorded_offsets(image: &Image<'_>, fixups: &Fixups<'_>, sections: &[&Section<'_>]) -> Result<()> {
    let is_table =
        |section: &Section<'_>| matches!(section.name, b"__unwind_info" | b"__eh_frame" | b"__gcc_except_tab");
    let mut sections = sections.to_vec();
    sections.sort_by_key(|section| section.offset);
    for holder in image.sections.iter().filter(|holder| !holder.is_code() && !is_table(holder)) {
        for (place, word) in addresses(&holder.range()).zip(holder.data.as_chunks().0) {
            let offset = u32::from_le_bytes(*word) as usize;
            if let Ok(index) = sections.binary_search_by_key(&offset, |section| section.offset)
                && !has_pointer(fixups, place..place + 4)
            {
                let name = sections[index].full_name();
                bail!(
                    Refused,
                    "{place} holds the file offset of section {name}, as for an embedded payload; \
                     shrink the image before that is recorded"
                );
            }
        }
    }
    Ok(())
}

/// Whether a pointer or an instruction leads to the section, or a string elsewhere names its segment.
fn is_found_in_memory(image: &Image<'_>, fixups: &Fixups<'_>, section: &Section<'_>) -> bool {
    let bounds = section.addr..=section.range().end;
    let leads_here = |(at, word): (Addr, &[u8; 4])| match Insn::decode(u32::from_le_bytes(*word), at) {
        Insn::Adrp { page, .. } => (section.addr.page()..section.range().end).contains(&page),
        Insn::Adr { target, .. } | Insn::Literal { target, .. } => bounds.contains(&target),
        _ => false,
    };
    let refers = |other: &Section<'_>| match other.is_code() {
        true => addresses(&other.range()).zip(other.data.as_chunks().0).any(leads_here),
        false => other.segment != section.segment && memmem::find(other.data, section.segment_name).is_some(),
    };
    fixups.rebases.iter().any(|rebase| bounds.contains(&rebase.target)) || image.sections.iter().any(refers)
}
