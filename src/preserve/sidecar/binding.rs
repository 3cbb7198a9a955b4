//! Ties a sidecar to one image, whether or not that image has since been stripped or optimised.
//!
//! Stripping and signing change only `__LINKEDIT`, so the data and most load commands are simply hashed.
//! Code is harder, because no hash can ignore a rewrite and still notice a changed offset. So the sidecar
//! holds the hash of the code as first linked, and the few instructions that a rewrite could touch.
//!
//! If the image's code has a different hash, those instructions are restored. The result must then have the
//! stored hash, and every instruction that was restored must be a valid rewrite.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::OnceLock;

use goblin::mach::constants::S_ATTR_DEBUG;
use goblin::mach::load_command as lc;
use rayon::prelude::*;

use super::{Digest, digest};
use crate::addr::Addr;
use crate::error::{Error, Result, error, in_order};
use crate::preserve::codec::{Reader, Writer, deflate, inflate};
use crate::preserve::rewrites::{explain, rewritable};
use crate::preserve::trace::{FixedSlots, fixed_slots};
use crate::preserve::{Atom, Preserved, Rewrite};
use crate::read::runtime::Fixups;
use crate::read::{Image, Section};

/// Code is hashed in runs. A run ends at the first boundary between atoms after this many bytes.
const RUN_SIZE: i64 = 128 << 10;

/// The load commands that are hashed whole, besides those of segments.
const BOUND_COMMANDS: [u32; 14] = [
    lc::LC_UUID,
    lc::LC_MAIN,
    lc::LC_UNIXTHREAD,
    lc::LC_ROUTINES_64,
    lc::LC_ID_DYLIB,
    lc::LC_LOAD_DYLIB,
    lc::LC_LOAD_WEAK_DYLIB,
    lc::LC_REEXPORT_DYLIB,
    lc::LC_LOAD_UPWARD_DYLIB,
    lc::LC_LOAD_DYLINKER,
    lc::LC_RPATH,
    lc::LC_BUILD_VERSION,
    lc::LC_VERSION_MIN_MACOSX,
    lc::LC_VERSION_MIN_IPHONEOS,
];

pub(super) struct Binding<'a> {
    /// The digests of the load commands, of the data, and of dyld's tables.
    digests: Vec<&'a [u8]>,
    /// For each run of code: its digest as first linked, and its rewritable words, deflated.
    runs: Vec<(&'a [u8], &'a [u8])>,
}

/// Whole atoms, and whatever lies between them, in one code section.
struct Run<'a> {
    addr: Addr,
    bytes: &'a [u8],
    atoms: &'a [Atom],
}

/// An atom, or a gap between atoms, as offsets into its [`Run`].
struct Part {
    range: Range<usize>,
    is_atom: bool,
}

pub(super) fn write(out: &mut Writer, image: &Image, preserved: &Preserved) -> Result<()> {
    out.list(&digests(image)?, |out, (_, digest)| out.bytes(digest));
    let slots = fixed_slots(image, &Fixups::parse(image)?);
    let runs = runs(image, &preserved.atoms);
    let runs: Vec<_> = runs.par_iter().map(|run| run.bind(&preserved.rewrites, &slots)).collect::<Result<_>>()?;
    out.list(&runs, |out, (digest, words)| {
        out.bytes(digest);
        out.bytes(words);
    });
    Ok(())
}

impl<'a> Binding<'a> {
    pub fn read(reader: &mut Reader<'a>) -> Result<Self> {
        Ok(Self {
            digests: reader.list(Reader::bytes)?,
            runs: reader.list(|reader| Ok((reader.bytes()?, reader.bytes()?)))?,
        })
    }

    pub fn check_all_but_code(&self, image: &Image) -> Result<()> {
        let mut stored = self.digests.iter().copied();
        match digests(image)?.into_iter().find(|(_, digest)| stored.next() != Some(digest)) {
            Some((what, _)) => Err(another_image(format_args!("the {what} differ"))),
            None => Ok(()),
        }
    }

    /// Checks the code against the sidecar, and returns the rewrites that it finds in the atoms.
    pub fn check_code(&self, image: &Image, atoms: &[Atom]) -> Result<Vec<Rewrite>> {
        let runs = runs(image, atoms);
        if runs.len() != self.runs.len() || runs.iter().map(|run| run.atoms.len()).sum::<usize>() != atoms.len() {
            return Err(another_image("its atoms do not fit the code"));
        }
        let slots = OnceLock::new();
        let check = |(run, &(stored, words)): (&Run, &(&[u8], &[u8]))| {
            if digest(run.bytes) == stored {
                return Ok(Vec::new());
            }
            let slots = slots
                .get_or_init(|| Fixups::parse(image).map(|fixups| fixed_slots(image, &fixups)).unwrap_or_default());
            run.find_rewrites(stored, words, slots)
        };
        Ok(in_order(runs.par_iter().zip(&self.runs).map(check))?.concat())
    }
}

impl Run<'_> {
    fn bind(&self, rewrites: &[Rewrite], slots: &FixedSlots) -> Result<(Digest, Vec<u8>)> {
        let from = |addr| rewrites.partition_point(|rewrite| rewrite.place < addr);
        let original = self.restored(&rewrites[from(self.addr)..from(self.addr + self.bytes.len() as u64)]);
        let mut words = Vec::new();
        for Part { range: part, .. } in self.parts() {
            rewritable(self.addr + part.start as u64, &original[part], slots, &mut words);
        }
        // Similar bytes compress better together, so all the first bytes are stored, then all the second,
        // and so on.
        let (mut out, mut last) = (Writer::default(), self.addr.page());
        out.list(&words, |out, word| out.number((word.place - std::mem::replace(&mut last, word.place)) as u64 / 4));
        out.0.extend((0..4).flat_map(|byte| words.iter().map(move |word| word.original.to_le_bytes()[byte])));
        Ok((digest(&original), deflate(&out.0)?))
    }

    fn unpack(&self, words: &[u8]) -> Result<Vec<Rewrite>> {
        let words = inflate(words)?;
        let (mut reader, mut last) = (Reader(&words), self.addr.page());
        let places = reader.list(|reader| {
            last = last + (reader.number()? << 2);
            Ok(last)
        })?;
        let byte = |at: usize| reader.0.get(at).copied().unwrap_or(0);
        let word = |index| u32::from_le_bytes([0, 1, 2, 3].map(|position| byte(position * places.len() + index)));
        Ok(places.iter().enumerate().map(|(index, &place)| Rewrite { place, original: word(index) }).collect())
    }

    fn find_rewrites(&self, stored: &[u8], words: &[u8], slots: &FixedSlots) -> Result<Vec<Rewrite>> {
        let original = self.restored(&self.unpack(words)?);
        if digest(&original) != stored {
            let (start, end) = (self.addr, self.addr + self.bytes.len() as u64);
            return Err(another_image(format_args!("the code between {start} and {end} differs")));
        }
        let (mut in_atoms, mut outside) = (Vec::new(), Vec::new());
        for Part { range: part, is_atom } in
            self.parts().into_iter().filter(|part| original[part.range.clone()] != self.bytes[part.range.clone()])
        {
            let (addr, rewrites) = (self.addr + part.start as u64, if is_atom { &mut in_atoms } else { &mut outside });
            if let Some(place) = explain(addr, &original[part.clone()], &self.bytes[part], slots, rewrites).first() {
                return Err(another_image(format_args!("the instruction at {place} differs")));
            }
        }
        Ok(in_atoms)
    }

    fn restored(&self, words: &[Rewrite]) -> Cow<'_, [u8]> {
        let mut bytes = Cow::from(self.bytes);
        for word in words {
            if let Some(stored) =
                bytes.to_mut().get_mut((word.place - self.addr) as usize..).and_then(<[u8]>::first_chunk_mut)
            {
                *stored = word.original.to_le_bytes();
            }
        }
        bytes
    }

    /// The atoms and the gaps between them, in order.
    fn parts(&self) -> Vec<Part> {
        let (mut parts, mut covered) = (Vec::new(), 0);
        for atom in self.atoms {
            let start = (atom.addr - self.addr) as usize;
            let gap = std::mem::replace(&mut covered, start + atom.size as usize)..start;
            parts.extend([Part { range: gap, is_atom: false }, Part { range: start..covered, is_atom: true }]);
        }
        parts.push(Part { range: covered..self.bytes.len(), is_atom: false });
        parts.retain(|part| !part.range.is_empty());
        parts
    }
}

/// All code, cut into runs, ascending. An atom that is not inside a code section is in no run.
fn runs<'a>(image: &Image<'a>, atoms: &'a [Atom]) -> Vec<Run<'a>> {
    let mut sections: Vec<_> = bound_sections(image).filter(|section| section.is_code()).collect();
    sections.sort_by_key(|section| section.addr);
    let mut runs = Vec::new();
    for section in sections {
        let (mut addr, mut bytes) = (section.addr, section.data);
        let rest = &atoms[atoms.partition_point(|atom| atom.addr < addr)..];
        let mut rest = &rest[..rest.partition_point(|atom| atom.range().end <= addr + bytes.len() as u64)];
        while !bytes.is_empty() {
            let atoms = rest.split_off(..rest.partition_point(|atom| atom.addr - addr < RUN_SIZE)).unwrap_or_default();
            let size = rest.first().map_or(bytes.len(), |next| (next.addr - addr) as usize);
            runs.push(Run { addr, bytes: bytes.split_off(..size).unwrap_or_default(), atoms });
            addr = addr + size as u64;
        }
    }
    runs
}

fn bound_sections<'i, 'a>(image: &'i Image<'a>) -> impl Iterator<Item = &'i Section<'a>> {
    image
        .sections
        .iter()
        .filter(|section| section.header.flags & S_ATTR_DEBUG == 0 && section.segment_name != b"__DWARF")
}

fn of_all(parts: Vec<&[u8]>) -> Digest {
    digest(parts.into_iter().flat_map(digest).collect::<Vec<_>>().as_slice())
}

pub(super) fn commands_digest(image: &Image) -> Digest {
    let segments = image.segments.iter().filter(|segment| !matches!(segment.name, b"__LINKEDIT" | b"__DWARF"));
    let segments: Vec<_> = segments.map(|segment| segment.header_offset).collect();
    let is_bound = |kind, offset| BOUND_COMMANDS.contains(&kind) || segments.binary_search(&offset).is_ok();
    let commands = image.commands.iter().filter(|command| is_bound(command.kind, command.offset));
    // The header's first 16 bytes give the architecture and the kind of file.
    of_all([&image.data[..16]].into_iter().chain(commands.map(|command| command.bytes)).collect())
}

/// The digests of what neither `strip` nor `optimize` changes, each with its name.
fn digests(image: &Image) -> Result<[(&'static str, Digest); 3]> {
    let data = bound_sections(image).filter(|section| !section.is_code()).map(|section| section.data);
    Ok([
        ("UUID or other load commands", commands_digest(image)),
        ("data sections", of_all(data.collect())),
        ("fixups", of_all(fixup_tables(image)?)),
    ])
}

fn fixup_tables<'a>(image: &Image<'a>) -> Result<Vec<&'a [u8]>> {
    let mut tables = vec![image.linkedit_data(lc::LC_DYLD_CHAINED_FIXUPS)?];
    if let Some(command) = image.dyld_info() {
        let info: lc::DyldInfoCommand = command.parse()?;
        for (offset, size) in [
            (info.rebase_off, info.rebase_size),
            (info.bind_off, info.bind_size),
            (info.weak_bind_off, info.weak_bind_size),
            (info.lazy_bind_off, info.lazy_bind_size),
        ] {
            tables.push(image.bytes(offset.into(), size.into(), "a table of dyld opcodes")?);
        }
    }
    Ok(tables)
}

fn another_image(cause: impl std::fmt::Display) -> Error {
    error!(Mismatch, "the sidecar was made for another image: {cause}")
}
