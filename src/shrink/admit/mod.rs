//! Refuses the images that cannot be shrunk safely, before any code is lifted. Each refusal names its cause.

mod custom_sections;
mod unclaimed_bytes;

use goblin::mach::constants::{S_DTRACE_DOF, VM_PROT_EXECUTE};
use goblin::mach::header::{MH_EXECUTE, MH_PIE, SIZEOF_HEADER_64};
use goblin::mach::load_command::*;
use goblin::mach::symbols::{N_INDR, N_STAB, N_TYPE};
use memchr::memmem;

pub use self::custom_sections::possible_distances;
use crate::addr::Addr;
use crate::arm64::{Flow, PAGE, RET};
use crate::error::{Result, bail, error};
use crate::facts::may_hide_code;
use crate::read::{Image, Section, Segment, Symbols, function_starts};
use crate::shrink::model::code::addresses;
use crate::shrink::model::op::Op;

/// Every `bl` has to reach across `__text`. Past this, linkers add islands that no object explains.
const MAX_TEXT_SIZE: u64 = 124 << 20;
/// The log2 of the largest alignment of a zero-filled section. More is damage: no offset in an image reaches so far.
const MAX_ZERO_FILL_ALIGN: u32 = 31;
const LC_TARGET_TRIPLE: u32 = 0x39;
/// V8 names this function in one of its messages, in any build.
const V8_STRING: &[u8] = b"v8::HandleScope::CreateHandle()";
/// Segments that single-file packers add, and read back by file offset.
const PAYLOAD_SEGMENTS: [&[u8]; 5] = [b"NODE_SEA", b"__POSTJECT", b"__BUN", b"__SUI", b"__DWARF"];

/// Checks all that any image has to satisfy.
pub fn admit(image: &Image<'_>) -> Result<()> {
    sections(image)?;
    commands(image)?;
    segments(image)?;
    symbols(image)?;
    let lists_pointers = [LC_DYLD_INFO, LC_DYLD_INFO_ONLY, LC_DYLD_CHAINED_FIXUPS].map(|kind| image.command(kind));
    if lists_pointers.iter().all(Option::is_none)
        || image.header.filetype == MH_EXECUTE && image.header.flags & MH_PIE == 0
    {
        bail!(Refused, "it is linked for a fixed address, so nothing lists its pointers");
    }
    if function_starts(image)?.is_empty() {
        bail!(Refused, "it has no function starts, symbols or unwind tables to tell its functions by");
    }
    unclaimed_bytes::refuse(image)?;
    custom_sections::refuse_payloads(image)?;
    let text = text(image)?;
    match image
        .sections
        .iter()
        .find(|section| may_hide_code(image, section) && is_code_that_needs(section, image.base(), text))
    {
        Some(section) => {
            bail!(Refused, "section {} holds code, but is not marked pure_instructions", section.full_name())
        }
        None => Ok(()),
    }
}

/// Whether a section looks like code that refers to `__text` or the header. Data may do that by chance,
/// but seldom also has a `ret` or ends in a branch.
fn is_code_that_needs(section: &Section<'_>, base: Addr, text: &Section<'_>) -> bool {
    let words = || section.data.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word));
    let ends = words()
        .rfind(|&word| word != 0)
        .is_some_and(|last| Flow::in_branch_group(last) && Flow::of(last) != Flow::Unknown);
    let moves_apart = base..text.range().end;
    let mut ops = words().zip(addresses(&section.range())).map(|(word, at)| Op::decode(word, at));
    (ends || words().any(|word| word == RET))
        && ops.any(|op| matches!(op, Op::Relative { target, .. } if moves_apart.contains(&target)))
}

/// Refuses an image that shows signs of holding offsets to its code. Only the objects tell those from other numbers.
pub fn admit_without_objects(image: &Image<'_>) -> Result<()> {
    let sign = if image.sections.iter().any(|section| section.name.starts_with(b"__swift")) {
        "it holds Swift, whose relative pointers to code only the objects tell"
    } else if image
        .section("__TEXT", "__cstring")
        .is_some_and(|strings| memmem::find(strings.data, V8_STRING).is_some())
    {
        "it holds V8, which finds its built-in functions by a table of offsets"
    } else if has_relative_vtables(image)? {
        "it has relative vtables, whose pointers to code only the objects tell"
    } else {
        return custom_sections::refuse_without_objects(image);
    };
    bail!(Refused, "--image-only is for C, C++ and Rust, and {sign}; give --map or --relocs")
}

/// Whether any vtable is in `__TEXT`. Ordinary vtables hold pointers, and so cannot be there.
fn has_relative_vtables(image: &Image<'_>) -> Result<bool> {
    let (symbols, text) = (Symbols::parse(image)?, image.segment("__TEXT").map(Segment::range).unwrap_or_default());
    let mut in_text = symbols.iter().filter(|symbol| symbol.addr().is_some_and(|addr| text.contains(&addr)));
    Ok(in_text.any(|symbol| symbols.name(&symbol).starts_with(b"__ZTV")))
}

fn sections(image: &Image<'_>) -> Result<()> {
    for section in &image.sections {
        if section.kind() == S_DTRACE_DOF {
            bail!(Refused, "section {} holds DTrace probes, which cannot be moved", section.full_name());
        } else if section.header.nreloc != 0 {
            bail!(Refused, "section {} still has relocations", section.full_name());
        }
    }
    Ok(())
}

fn commands(image: &Image<'_>) -> Result<()> {
    for command in &image.commands {
        match command.kind {
            LC_SEGMENT_64
            | LC_SYMTAB
            | LC_DYSYMTAB
            | LC_UUID
            | LC_CODE_SIGNATURE
            | LC_FUNCTION_STARTS
            | LC_DATA_IN_CODE
            | LC_DYLD_INFO
            | LC_DYLD_INFO_ONLY
            | LC_DYLD_CHAINED_FIXUPS
            | LC_DYLD_EXPORTS_TRIE
            | LC_MAIN
            | LC_UNIXTHREAD
            | LC_ROUTINES_64
            | LC_ENCRYPTION_INFO_64 => {}
            // These hold no address or file offset. Only an empty split-seg table comes this far.
            LC_LOAD_DYLIB
            | LC_LOAD_WEAK_DYLIB
            | LC_REEXPORT_DYLIB
            | LC_LOAD_UPWARD_DYLIB
            | LC_ID_DYLIB
            | LC_LOAD_DYLINKER
            | LC_RPATH
            | LC_DYLD_ENVIRONMENT
            | LC_SUB_FRAMEWORK
            | LC_SUB_UMBRELLA
            | LC_SUB_CLIENT
            | LC_SUB_LIBRARY
            | LC_BUILD_VERSION
            | LC_SOURCE_VERSION
            | LC_VERSION_MIN_MACOSX
            | LC_VERSION_MIN_IPHONEOS
            | LC_VERSION_MIN_TVOS
            | LC_VERSION_MIN_WATCHOS
            | LC_LINKER_OPTION
            | LC_TARGET_TRIPLE
            | LC_SEGMENT_SPLIT_INFO
            | LC_DYLIB_CODE_SIGN_DRS => {}
            kind => {
                bail!(Refused, "load command {kind:#x} ({}) may hold addresses that cannot be moved", cmd_to_str(kind))
            }
        }
    }
    Ok(())
}

/// The segments have to follow each other in the file and in memory, from `__TEXT` to `__LINKEDIT`.
/// Each starts a page, but Zig's linker does not round their sizes up, and ld64 leaves pages of zeros in
/// the file for the alignment of a zero-filled section, or for a segment that is all zero-fill.
fn segments(image: &Image<'_>) -> Result<()> {
    let mapped =
        &image.segments[usize::from(image.segments.first().is_some_and(|first| first.name == b"__PAGEZERO"))..];
    let [text, .., last] = mapped else { bail!(Refused, "it has no __TEXT and __LINKEDIT segments") };
    if text.name != b"__TEXT" || text.offset != 0 || text.size != text.data.len() as u64 || last.name != b"__LINKEDIT" {
        bail!(Refused, "its segments do not run from __TEXT to __LINKEDIT");
    }
    if image.base() != text.addr || mapped.len() < image.segments.len() && image.segments[0].range().end > text.addr {
        bail!(Refused, "__PAGEZERO overlaps __TEXT");
    }
    let (mut file_end, mut memory_end) = (0_usize, text.addr);
    for (index, segment) in mapped.iter().enumerate() {
        let name = segment.name.escape_ascii();
        if PAYLOAD_SEGMENTS.contains(&segment.name) {
            bail!(Refused, "segment {name} holds an embedded payload");
        }
        let skipped = image.data.get(file_end.next_multiple_of(PAGE as usize)..segment.offset);
        let is_padding =
            |bytes: &[u8]| bytes.len().is_multiple_of(PAGE as usize) && bytes.iter().all(|&byte| byte == 0);
        let is_overaligned = |section: &Section<'_>| section.addr < segment.addr && section.header.align > PAGE.ilog2();
        let may_skip = image.sections.iter().any(is_overaligned) || index > 0 && mapped[index - 1].data.is_empty();
        let in_place =
            segment.data.is_empty() || skipped.is_some_and(|bytes| bytes.is_empty() || may_skip && is_padding(bytes));
        if !in_place || segment.addr < memory_end || segment.addr.0 % PAGE != 0 {
            bail!(Refused, "segment {name} is not on the 16 KiB page after the segment before it");
        }
        let has_code =
            || image.sections.iter().any(|section| section.segment_name == segment.name && section.is_code());
        if index > 0 && segment.initial_protection & VM_PROT_EXECUTE != 0 && !has_code() {
            bail!(Refused, "segment {name} is executable, and has no section of instructions");
        }
        file_end = if segment.data.is_empty() { file_end } else { segment.offset + segment.data.len() };
        memory_end = segment.range().end;
    }
    if last.data.is_empty() || file_end != image.data.len() {
        bail!(Refused, "{} bytes follow __LINKEDIT", image.data.len() - file_end);
    }
    let mut end = text.addr + (SIZEOF_HEADER_64 as u64 + u64::from(image.header.sizeofcmds));
    for section in &image.sections {
        let segment = &image.segments[section.segment];
        let is_mapped = section.data.is_empty() || image.offset_of(section.addr) == Some(section.offset);
        let is_inside = segment.addr <= section.addr && section.range().end <= segment.range().end;
        if section.addr < end
            || section.segment_name != segment.name
            || !is_inside
            || !is_mapped
            || section.offset + section.data.len() > last.offset
        {
            bail!(Refused, "section {} is out of order, or not where its segment maps it", section.full_name());
        }
        if section.is_code() && (section.addr.0 | section.size) % 4 != 0 {
            bail!(Refused, "section {} is not made of whole instructions", section.full_name());
        }
        end = section.range().end;
    }
    Ok(())
}

fn symbols(image: &Image<'_>) -> Result<()> {
    if Symbols::parse(image)?.iter().any(|symbol| symbol.kind & (N_STAB | N_TYPE) == N_INDR) {
        bail!(Refused, "it has indirect symbols (N_INDR)");
    }
    Ok(())
}

fn text<'i, 'a>(image: &'i Image<'a>) -> Result<&'i Section<'a>> {
    let first = image.sections.first().filter(|section| section.name == b"__text" && section.segment_name == b"__TEXT");
    let text = first.filter(|text| text.is_code()).ok_or_else(|| error!(Refused, "__text is not its first section"))?;
    if text.size > MAX_TEXT_SIZE {
        bail!(Refused, "__text is larger than {} MiB", MAX_TEXT_SIZE >> 20);
    }
    let is_overaligned = |section: &&Section<'_>| {
        section.header.align > if section.is_zerofill() { MAX_ZERO_FILL_ALIGN } else { PAGE.ilog2() }
    };
    if let Some(section) = image.sections.iter().find(is_overaligned) {
        bail!(Refused, "section {} is aligned to more than a page", section.full_name());
    }
    Ok(text)
}
