//! The sections that have bytes in the file, each with the way in which it divides into pieces.

use std::ops::Range;

use goblin::mach::constants::{
    S_CSTRING_LITERALS, S_LAZY_SYMBOL_POINTERS, S_MOD_INIT_FUNC_POINTERS, S_MOD_TERM_FUNC_POINTERS,
    S_NON_LAZY_SYMBOL_POINTERS, S_SYMBOL_STUBS, S_THREAD_LOCAL_VARIABLE_POINTERS,
};

use crate::addr::Addr;
use crate::read::{Image, Section};

/// A place in the slice.
pub type Offset = u32;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Content {
    Code,
    Data,
    /// Strings that each end with a zero byte.
    Strings,
    /// Stubs or pointers of this size, whose symbols the indirect symbol table gives.
    Slots(u32),
    /// Pointers, each of which is there for the sake of its target, as in a list of classes.
    PointerList,
    /// As `PointerList`, with 32-bit relative pointers.
    RelativeList,
    /// The FDEs of `__eh_frame`, or the LSDAs of `__gcc_except_tab`.
    Unwinding,
    /// What the linker made for the whole image, which is not cut.
    Whole,
}

pub struct Part<'a> {
    pub section: &'a Section<'a>,
    pub range: Range<Offset>,
    pub content: Content,
}

pub struct Sections<'a> {
    pub image: &'a Image<'a>,
    /// Ascending in the file.
    pub parts: Vec<Part<'a>>,
    /// The address and the file range of each section that is loaded, ascending by address.
    by_address: Vec<(Addr, Range<Offset>)>,
}

impl<'a> Sections<'a> {
    pub fn new(image: &'a Image<'a>) -> Self {
        let part = |section: &'a Section<'a>| Part {
            section,
            range: section.offset as Offset..(section.offset + section.data.len()) as Offset,
            content: content_of(section),
        };
        let mut parts: Vec<_> = image.sections.iter().filter(|section| !section.data.is_empty()).map(part).collect();
        parts.sort_by_key(|part| part.range.start);
        let loaded = parts.iter().filter(|part| image.segments[part.section.segment].size > 0);
        let mut by_address: Vec<_> = loaded.map(|part| (part.section.addr, part.range.clone())).collect();
        by_address.sort_by_key(|(addr, _)| *addr);
        Self { image, parts, by_address }
    }

    /// `None` unless the address is in a section that has bytes.
    #[inline]
    pub fn offset_of(&self, addr: Addr) -> Option<Offset> {
        let (start, range) = self.by_address[..self.by_address.partition_point(|(start, _)| *start <= addr)].last()?;
        let within = addr.0 - start.0;
        (within < range.len() as u64).then(|| range.start + within as Offset)
    }

    /// The section of an offset that [`Sections::offset_of`] gave.
    #[inline]
    pub fn at(&self, offset: Offset) -> &Part<'a> {
        &self.parts[self.parts.partition_point(|part| part.range.end <= offset)]
    }
}

impl Part<'_> {
    #[inline]
    pub fn addr_of(&self, offset: Offset) -> Addr {
        self.section.addr + u64::from(offset - self.range.start)
    }

    /// Whether the section's symbols name functions or variables. In other sections, symbols are only labels
    /// that the compiler or the linker made.
    pub fn holds_symbols(&self) -> bool {
        matches!(self.content, Content::Code | Content::Data)
    }
}

fn content_of(section: &Section<'_>) -> Content {
    match (section.kind(), section.name) {
        (_, b"__unwind_info" | b"__stub_helper" | b"__objc_imageinfo") => Content::Whole,
        _ if section.segment_name == b"__DWARF" => Content::Whole,
        _ if section.is_unwind_table() => Content::Unwinding,
        (S_SYMBOL_STUBS, _) => Content::Slots(section.header.reserved2.max(4)),
        (S_NON_LAZY_SYMBOL_POINTERS | S_LAZY_SYMBOL_POINTERS | S_THREAD_LOCAL_VARIABLE_POINTERS, _) => {
            Content::Slots(8)
        }
        (S_CSTRING_LITERALS, _) | (_, b"__swift5_reflstr") => Content::Strings,
        (S_MOD_INIT_FUNC_POINTERS | S_MOD_TERM_FUNC_POINTERS, _) => Content::PointerList,
        (_, b"__objc_classlist" | b"__objc_nlclslist" | b"__objc_catlist" | b"__objc_nlcatlist") => {
            Content::PointerList
        }
        (_, b"__objc_protolist") => Content::PointerList,
        (_, b"__swift5_types" | b"__swift5_proto" | b"__swift5_protos" | b"__swift5_entry") => Content::RelativeList,
        (_, b"__swift_as_entry" | b"__swift_as_ret" | b"__swift_as_cont") => Content::RelativeList,
        _ if section.is_code() => Content::Code,
        _ => Content::Data,
    }
}
