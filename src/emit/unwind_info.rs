//! Writes `__unwind_info`.
//!
//! The header lists the commonest encodings, the personalities, an index of pages and an index of
//! LSDAs. In a page each entry is one word: a 24-bit offset from the page's first function, and an
//! 8-bit number that picks a common encoding or one of the page's own. Pages are packed with no
//! padding, as the unwinder needs none.

use std::cmp::Reverse;

use foldhash::HashMap;
use goblin::mach::constants::cputype::CPU_TYPE_X86_64;

use super::image_offset;
use crate::addr::Addr;
use crate::error::{Context, Result, bail, error};
use crate::read::runtime::{UnwindEntry, UnwindInfo, encoding};

const HEADER_WORDS: usize = 7;
const PAGE_HEADER_WORDS: usize = 3;
const PAGE_WORDS: usize = 1024;
const MAX_COMMON_ENCODINGS: usize = 127;

/// How to unwind the code from `start` to the next function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FunctionUnwind {
    pub start: Addr,
    /// The compact encoding, or 0 if the code cannot be unwound. Its personality and LSDA bits are ignored.
    pub encoding: u32,
    /// The slot that points to the personality function.
    pub personality: Option<Addr>,
    pub lsda: Option<Addr>,
}

/// Encodes `functions`, which must be ascending and stop at `end`. Of several at one address, the last
/// counts. The result's size does not depend on the addresses of the personalities or the LSDAs.
pub fn unwind_info(functions: &[FunctionUnwind], end: Addr, base: Addr, cpu_type: u32) -> Result<Vec<u8>> {
    merge(functions, end, cpu_type).and_then(|info| write(&info, base)).context(|| "__unwind_info")
}

/// Numbers the personalities, and merges neighbouring functions that unwind alike into one entry.
fn merge(functions: &[FunctionUnwind], end: Addr, cpu_type: u32) -> Result<UnwindInfo> {
    let mut info = UnwindInfo { end, ..UnwindInfo::default() };
    // For these encodings the unwinder uses the entry's start address, so that must be the function's own.
    let needs_own_entry = |word: u32| {
        word & encoding::HAS_LSDA != 0
            || encoding::fde_offset(word, cpu_type).is_some()
            || cpu_type == CPU_TYPE_X86_64 && word & encoding::MODE_MASK == encoding::X86_64_STACK_INDIRECT
    };
    for (index, &FunctionUnwind { start, encoding: mut word, personality, lsda }) in functions.iter().enumerate() {
        match functions.get(index + 1).map(|next| next.start) {
            Some(next) if next < start => bail!(Malformed, "the function at {next} is out of order"),
            Some(next) if next == start => continue,
            _ => {}
        }
        word &= !(encoding::PERSONALITY_MASK | encoding::HAS_LSDA);
        if lsda.is_some() {
            word |= encoding::HAS_LSDA;
        }
        if let Some(slot) = personality {
            word |= info.name_personality(slot).ok_or_else(|| error!(Refused, "it can name only 3 personalities"))?;
        }
        if needs_own_entry(word) || info.entries.last().is_none_or(|last| last.encoding != word) {
            info.entries.push(UnwindEntry { start, encoding: word, lsda });
        }
    }
    Ok(info)
}

fn common_encodings(entries: &[UnwindEntry]) -> Vec<u32> {
    let mut counts = HashMap::<u32, usize>::default();
    entries.iter().for_each(|entry| *counts.entry(entry.encoding).or_default() += 1);
    let mut repeated: Vec<_> = counts.into_iter().filter(|&(_, count)| count > 1).collect();
    repeated.sort_unstable_by_key(|&(encoding, count)| (Reverse(count), encoding));
    repeated.iter().take(MAX_COMMON_ENCODINGS).map(|&(encoding, _)| encoding).collect()
}

fn write(info: &UnwindInfo, base: Addr) -> Result<Vec<u8>> {
    let common = common_encodings(&info.entries);
    let numbers: HashMap<u32, usize> = common.iter().copied().zip(0..).collect();
    let (mut index, mut lsdas, mut pages) = (Vec::new(), Vec::new(), Vec::new());
    let mut rest = &info.entries[..];
    while let Some(first) = rest.first() {
        index.push((image_offset(first.start, base)?, pages.len(), lsdas.len()));
        let (written, after) = rest.split_at(write_page(&mut pages, rest, &numbers));
        for (start, lsda) in written.iter().filter_map(|entry| Some((entry.start, entry.lsda?))) {
            lsdas.extend([image_offset(start, base)?, image_offset(lsda, base)?]);
        }
        rest = after;
    }

    let personalities_at = HEADER_WORDS + common.len();
    let index_at = personalities_at + info.personalities.len();
    let lsdas_at = index_at + 3 * (index.len() + 1);
    let pages_at = lsdas_at + lsdas.len();
    let bytes = |words: usize| 4 * words as u32;
    let mut words = vec![1, bytes(HEADER_WORDS), common.len() as u32];
    words.extend([bytes(personalities_at), info.personalities.len() as u32, bytes(index_at), index.len() as u32 + 1]);
    words.extend(common);
    for &slot in &info.personalities {
        words.push(image_offset(slot, base)?);
    }
    words.extend(index.iter().flat_map(|&(first, page, lsda)| [first, bytes(pages_at + page), bytes(lsdas_at + lsda)]));
    words.extend([image_offset(info.end, base)?, 0, bytes(pages_at)]);
    Ok(words.into_iter().chain(lsdas).chain(pages).flat_map(u32::to_le_bytes).collect())
}

/// Writes a compressed page of as many of `entries` as fit, and returns their number.
fn write_page(out: &mut Vec<u32>, entries: &[UnwindEntry], common: &HashMap<u32, usize>) -> usize {
    let header = out.len();
    out.extend([0; PAGE_HEADER_WORDS]);
    let mut own: Vec<u32> = Vec::new();
    for entry in entries {
        let offset = entry.start - entries[0].start;
        let known = common.get(&entry.encoding).copied();
        let known = known.or_else(|| Some(common.len() + own.iter().position(|&word| word == entry.encoding)?));
        let number = known.unwrap_or(common.len() + own.len());
        let words = out.len() - header + own.len() + 1 + usize::from(known.is_none());
        if offset >> 24 != 0 || number >> 8 != 0 || words > PAGE_WORDS {
            break;
        }
        if known.is_none() {
            own.push(entry.encoding);
        }
        out.push(offset as u32 | (number as u32) << 24);
    }
    let count = out.len() - header - PAGE_HEADER_WORDS;
    let array = |words_before: usize, len: usize| (4 * words_before) as u32 | (len as u32) << 16;
    let fields =
        [UnwindInfo::COMPRESSED_PAGE, array(PAGE_HEADER_WORDS, count), array(PAGE_HEADER_WORDS + count, own.len())];
    out[header..][..PAGE_HEADER_WORDS].copy_from_slice(&fields);
    out.extend(own);
    count
}
