//! Objective-C's relative method lists, which refer to code with no fixup and no relocation.
//!
//! A list is a word of flags and entry size, a count, then three self-relative 32-bit fields for
//! each method: its name, its types and its implementation.

use super::Fixups;
use crate::addr::Addr;
use crate::error::{Result, bail};
use crate::read::Image;

const IS_RELATIVE: u32 = 0x8000_0000;
const ENTRY_SIZE_MASK: u32 = 0xfffc;
const ENTRY_SIZE: u64 = 12;
const HEADER_SIZE: u64 = 8;

/// The addresses of the non-null fields of all relative method lists, ascending.
pub fn relative_methods(image: &Image<'_>, fixups: &Fixups<'_>) -> Result<Vec<Addr>> {
    let mut lists = lists_in_use(image, fixups);
    for section in image.sections.iter().filter(|section| section.name == b"__objc_methlist") {
        let (mut at, end) = (section.addr, section.addr + section.data.len() as u64);
        while at < end {
            at = match list_end(image, at)? {
                Some(next) => {
                    lists.push(at);
                    next
                }
                None if image.word_at(at) == Some(0) => at + 4,
                None => bail!(Refused, "{} holds something other than a method list at {at}", section.full_name()),
            };
        }
    }
    lists.sort_unstable();
    lists.dedup();

    let (mut places, mut previous_end) = (Vec::new(), Addr(0));
    for list in lists {
        let Some(end) = list_end(image, list)? else { continue };
        if list < std::mem::replace(&mut previous_end, end) {
            bail!(Malformed, "the method list at {list} overlaps another");
        }
        let fields = (list.0 + HEADER_SIZE..end.0).step_by(4).map(Addr);
        places.extend(fields.filter(|&place| image.word_at(place) != Some(0)));
    }
    Ok(places)
}

/// The end of the list at an address, if it is a relative one.
fn list_end(image: &Image<'_>, list: Addr) -> Result<Option<Addr>> {
    let Some(flags) = image.word_at(list).filter(|flags| flags & IS_RELATIVE != 0) else { return Ok(None) };
    let size = HEADER_SIZE + ENTRY_SIZE * u64::from(image.word_at(list + 4).unwrap_or(0));
    let room = image.bytes_from(list).map_or(0, <[u8]>::len) as u64;
    if u64::from(flags & ENTRY_SIZE_MASK) != ENTRY_SIZE || size > room {
        bail!(Malformed, "the method list at {list} has an impossible size");
    }
    Ok(Some(list + size))
}

/// The method lists, of either kind, of every class, metaclass and category.
fn lists_in_use(image: &Image<'_>, fixups: &Fixups<'_>) -> Vec<Addr> {
    let field = |object: Addr, offset| fixups.rebase_at(object + offset).map(|rebase| rebase.target);
    // `class_t::data` keeps flags in its low bits, and points to the `class_ro_t` that has `baseMethods`.
    let methods_of = |class: Addr| field(Addr(field(class, 32)?.0 & !7), 32);
    let mut lists = Vec::new();
    for section in &image.sections {
        let objects = (0..section.data.len() as u64).step_by(8).filter_map(|offset| field(section.addr, offset));
        match section.name {
            b"__objc_classlist" => {
                lists.extend(objects.flat_map(|class| [Some(class), field(class, 0)]).flatten().filter_map(methods_of));
            }
            b"__objc_catlist" | b"__objc_catlist2" => {
                lists.extend(objects.flat_map(|category| [field(category, 16), field(category, 24)]).flatten());
            }
            _ => {}
        }
    }
    lists
}
