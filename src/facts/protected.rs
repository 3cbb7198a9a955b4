//! The ranges of code that may not change, whatever they hold.

use std::ops::Range;

use goblin::mach::constants::VM_PROT_WRITE;
use memchr::memmem;
use serde::Serialize;

use super::Reason;
use super::addresses::Finding;
use crate::addr::Addr;
use crate::arm64::{Flow, NOP, is_instruction, is_udf};
use crate::error::Result;
use crate::read::runtime::UnwindInfo;
use crate::read::{Code, Image, Pos, Section, Symbols, data_in_code};

/// The suffixes of the symbols that bound a FIPS module of BoringSSL or AWS-LC. A build may add a prefix.
const MODULE_MARKERS: [&[u8]; 2] = [b"BORINGSSL_bcm_text_start", b"BORINGSSL_bcm_text_end"];
/// Strings that only a module which hashes itself holds: BoringSSL's and AWS-LC's, then OpenSSL's.
const MODULE_STRINGS: [&[u8]; 2] = [b"FIPS integrity test", b"Module_Integrity\0"];

const EVERYTHING: Range<Addr> = Addr(0)..Addr(u64::MAX);

/// A range of code that is left alone.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Protected {
    /// Its addresses.
    #[serde(flatten)]
    pub range: Range<Addr>,
    /// Why it is left alone.
    pub reason: Reason,
}

/// The fields of a [`Finding::Subtracted`].
#[derive(Clone, Copy)]
struct Operand {
    at: Pos,
    addr: Addr,
    kept: bool,
    is_first: bool,
}

/// Collects the protected ranges of an image.
pub struct ProtectedRanges<'a> {
    code: &'a Code<'a>,
    ranges: Vec<Protected>,
    /// The ranges that `LC_DATA_IN_CODE` marks, ascending.
    marked: Vec<Range<Addr>>,
    unwind: UnwindInfo,
}

impl<'a> ProtectedRanges<'a> {
    /// Starts with the ranges that the image's own tables give: marked data, FIPS modules and writable code.
    pub fn new(image: &Image<'_>, code: &'a Code<'a>) -> Result<Self> {
        let mut marked: Vec<_> = data_in_code(image)?.into_iter().map(|entry| entry.range).collect();
        marked.sort_by_key(|range| range.start);
        let ranges = marked.iter().map(|range| Protected { range: range.clone(), reason: Reason::Data }).collect();
        let mut protected = Self { code, ranges, marked, unwind: UnwindInfo::parse(image)? };
        if let Some(module) = hashed_module(image)? {
            protected.add(module, Reason::SelfHashing);
        }
        let is_writable = |section: &&Section| image.segments[section.segment].initial_protection & VM_PROT_WRITE != 0;
        for section in image.sections.iter().filter(|section| section.is_code()).filter(is_writable) {
            protected.add(section.range(), Reason::Writable);
        }
        Ok(protected)
    }

    pub fn add(&mut self, range: Range<Addr>, reason: Reason) {
        self.ranges.push(Protected { range, reason });
    }

    pub fn add_function_around(&mut self, pos: Pos, reason: Reason) {
        self.add(self.code.addresses(self.code.function_around(pos)), reason);
    }

    pub fn is_marked(&self, addr: Addr) -> bool {
        self.marked[..self.marked.partition_point(|range| range.start <= addr)]
            .last()
            .is_some_and(|range| addr < range.end)
    }

    /// Protects whatever the program may read through the addresses that it takes. `findings` is sorted.
    pub fn add_findings(&mut self, findings: &[Finding]) {
        let code = self.code;
        let is_scanned = |addr| {
            [Finding::Scanned(addr), Finding::PerhapsScanned(addr)]
                .iter()
                .any(|scan| findings.binary_search(scan).is_ok())
        };
        let mut bounded = foldhash::HashSet::default();
        let operand = |finding: &Finding| match *finding {
            Finding::Subtracted { at, addr, kept, is_first } => Some(Operand { at, addr, kept, is_first }),
            _ => None,
        };
        let operands: Vec<_> = findings.iter().filter_map(operand).collect();
        for all in operands.chunk_by(|a, b| a.at == b.at) {
            let (Operand { addr: start, kept, is_first, .. }, end) = (all[0], all[all.len() - 1].addr);
            // Subtracting two addresses gives the length of a range. Merely comparing them may be a test of
            // function pointers, so that counts only if one of them is also scanned.
            if all.iter().any(|other| other.is_first != is_first)
                && start < end
                && (kept || all.iter().any(|each| is_scanned(each.addr)))
            {
                self.add(start..end, Reason::SelfHashing);
                bounded.extend(all.iter().map(|each| each.addr));
            }
        }
        let anchors_own_function = |finding: &Finding| match *finding {
            Finding::BranchBase { at, addr }
                if matches!(Flow::of(code.word(at)), Flow::JumpTo(_))
                    && code.pos_of(addr).is_some_and(|pos| code.function_of(pos) == code.function_of(at)) =>
            {
                Some(addr)
            }
            _ => None,
        };
        let anchors: foldhash::HashSet<_> = findings.iter().filter_map(anchors_own_function).collect();
        if findings.iter().any(|finding| matches!(finding, Finding::ScannedFromHeader { .. })) {
            self.add(EVERYTHING, Reason::SelfHashing);
        }
        for &finding in findings {
            let addr = finding.addr();
            if let Finding::LimitReached { is_page: true, .. } = finding {
                let on_page = (0..0x1000).step_by(4).filter_map(|offset| code.function_at(addr + offset));
                let mut functions: Vec<_> = on_page.collect();
                functions.dedup();
                functions
                    .into_iter()
                    .for_each(|function| self.add(code.addresses(code.function(function)), Reason::SearchLimit));
            }
            let Some(pos) = code.pos_of(addr).filter(|_| !self.is_marked(addr)) else { continue };
            let is_start = code.is_bound(pos) && code.addr_of(pos) == addr;
            match finding {
                Finding::Read { size, .. } => self.add(addr..addr + size, Reason::Data),
                Finding::Taken(_) if !is_start && !anchors.contains(&addr) => {
                    self.add_function_around(pos, Reason::MayBeData)
                }
                Finding::BranchBase { .. } if anchors_own_function(&finding).is_none() => {
                    self.add_function_around(pos, Reason::ComputedBranch);
                }
                Finding::Indexed(_) if !anchors.contains(&addr) => {
                    self.add_function_around(pos, Reason::ComputedBranch)
                }
                // The address may be that of a labelled constant, unless it has unwind information.
                Finding::LimitReached { .. }
                    if !is_start || self.unwind.entry_at(addr).is_none_or(|entry| entry.encoding == 0) =>
                {
                    self.add_function_around(pos, Reason::SearchLimit)
                }
                // Rewriting this instruction might hide the evidence from a second run.
                Finding::LoadsCodePointer(_) => self.add(addr..addr + 4, Reason::ReadsCode),
                Finding::Scanned(_) | Finding::PerhapsScanned(_) if bounded.contains(&addr) => {}
                // A scan that starts at a function and has no known bound may run to the end of the section.
                Finding::Scanned(_) if is_start && looks_like_code(code, code.function_around(pos)) => {
                    let section = code.section_of(pos).unwrap_or(pos..pos);
                    self.add(code.addresses(pos..section.end), Reason::SelfHashing);
                }
                Finding::Scanned(_) | Finding::PerhapsScanned(_) | Finding::PartlyRead(_) => {
                    self.add_function_around(pos, Reason::Data)
                }
                _ => {}
            }
        }
    }

    /// Returns the ranges rounded out to whole words, clipped to the code sections, ascending and disjoint.
    pub fn finish(mut self) -> Vec<Protected> {
        self.ranges
            .sort_by_key(|protected| (protected.range.start, std::cmp::Reverse(protected.range.end), protected.reason));
        let mut disjoint: Vec<Protected> = Vec::new();
        for section in self.code.sections() {
            let Range { start: mut free, end: limit } = self.code.addresses(section);
            for Protected { range, reason } in &self.ranges {
                let (start, end) =
                    (Addr(range.start.0 & !3).max(free), Addr(range.end.min(limit).0.next_multiple_of(4)));
                match disjoint.last_mut() {
                    _ if start >= end => continue,
                    Some(last) if last.range.end == start && last.reason == *reason => last.range.end = end,
                    _ => disjoint.push(Protected { range: start..end, reason: *reason }),
                }
                free = end;
            }
        }
        disjoint.sort_by_key(|protected| protected.range.start);
        disjoint
    }
}

/// Whether a function's last instruction, padding aside, is one that code can end with.
pub fn ends_like_code(code: &Code<'_>, function: Range<Pos>) -> bool {
    let last = function.rev().map(|pos| code.word(pos)).find(|&word| word != 0 && word != NOP);
    last.is_some_and(|word| Flow::in_branch_group(word) && !matches!(Flow::of(word), Flow::Next | Flow::Unknown))
}

fn looks_like_code(code: &Code<'_>, function: Range<Pos>) -> bool {
    let opening = function.clone().map(|pos| code.word(pos)).take(3);
    let is_real = |word: u32| !is_udf(word) && is_instruction(word);
    // Constants may follow the last instruction, so a plausible opening is enough.
    let ends_early = opening.clone().position(|word| !Flow::of(word).falls_through()).map_or(3, |index| index + 1);
    opening.take(ends_early).all(is_real)
        && function.map(|pos| code.word(pos)).any(|word| matches!(Flow::of(word), Flow::Return | Flow::Jump(_)))
}

/// The range that a FIPS module hashes: between its markers, or everything if they are stripped.
fn hashed_module(image: &Image<'_>) -> Result<Option<Range<Addr>>> {
    let symbols = Symbols::parse(image)?;
    if memmem::find(symbols.strings, MODULE_MARKERS[0]).is_some() {
        let [starts, ends] = MODULE_MARKERS.map(|marker| {
            let markers = symbols.iter().filter(|symbol| symbols.name(symbol).ends_with(marker));
            markers.filter_map(|symbol| symbol.addr()).collect::<Vec<_>>()
        });
        if let (Some(&start), Some(&end)) = (starts.iter().min(), ends.iter().max()) {
            return Ok(Some(start..end));
        }
    }
    let mut strings = image.sections.iter().filter(|section| section.name == b"__cstring");
    let is_module =
        strings.any(|section| MODULE_STRINGS.iter().any(|string| memmem::find(section.data, string).is_some()));
    Ok(is_module.then_some(EVERYTHING))
}
