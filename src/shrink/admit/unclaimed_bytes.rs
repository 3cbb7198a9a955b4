//! Bytes that belong to no section and no table, which a new layout would lose.
//!
//! Packers keep scripts and archives wherever a file has room, and find them again by file offset.
//! So every byte has to be claimed by something that is carried over, or be zero, or be one of three
//! kinds of litter: the name of a symbol that is gone, the end of an earlier export trie, and the page hashes
//! of an earlier signature.

use std::ops::Range;

use goblin::mach::header::SIZEOF_HEADER_64;
use goblin::mach::load_command::*;
use memchr::memmem;
use object::LittleEndian as LE;
use object::macho::{CS_SUPPORTSTEAMID, DyldInfoCommand as Opcodes};
use scroll::{BE, Pread, Uleb128};

use crate::error::{Context, Result, bail, error};
use crate::patched::Patched;
use crate::read::runtime::occupied::{self, Stream};
use crate::read::signature::{HashKind, Signature, pages};
use crate::read::{Image, Section, Symbols, indirect_symbols};

/// How the names that compilers make begin.
const NAME_PREFIXES: [&[u8]; 5] = [b"_", b"l_", b"l.", b"ltmp", b"GCC_except_table"];

pub fn refuse(image: &Image<'_>) -> Result<()> {
    let mut claims = Claims { file: image.data, ranges: Vec::new() };
    claims.ranges.push(0..SIZEOF_HEADER_64 + image.header.sizeofcmds as usize);
    claims.add_sections(image)?;
    claims.add_dyld_tables(image)?;
    claims.add_code_tables(image)?;
    claims.add_symbols(image)?;
    Signature::read(image)?.iter().try_for_each(|signature| claims.add_signature(signature))?;
    let Some(offset) = claims.first_unclaimed() else { return Ok(()) };
    let segment = image.segments.iter().rfind(|segment| !segment.data.is_empty() && segment.offset <= offset);
    bail!(
        Refused,
        "{} holds bytes at file offset {offset:#x} that belong to no section or table, such as an embedded \
         payload; shrink the image before they are added",
        segment.map_or(&b"the file"[..], |segment| segment.name).escape_ascii()
    )
}

/// The ranges of a file that are accounted for.
struct Claims<'a> {
    file: &'a [u8],
    ranges: Vec<Range<usize>>,
}

impl Claims<'_> {
    /// Claims `bytes`, which are borrowed from the file.
    fn add(&mut self, bytes: &[u8]) {
        self.add_parts(bytes, std::iter::once(0..bytes.len()));
    }

    fn add_parts(&mut self, table: &[u8], parts: impl IntoIterator<Item = Range<usize>>) {
        let Some(start) = table.first().and_then(|first| self.file.element_offset(first)) else { return };
        let in_file = |offset: usize| start + offset.min(table.len());
        self.ranges.extend(parts.into_iter().map(|part| in_file(part.start)..in_file(part.end)));
    }

    /// The unwind tables are written afresh, so only what their formats explain is carried over.
    fn add_sections(&mut self, image: &Image<'_>) -> Result<()> {
        for Section { segment_name, name, data, .. } in &image.sections {
            match (*segment_name, *name) {
                (b"__TEXT", b"__unwind_info") => {
                    self.add_parts(data, occupied::unwind_info(data).context(|| "__unwind_info")?)
                }
                (b"__TEXT", b"__eh_frame") => self.add(&data[..occupied::eh_frame(data)]),
                _ => self.add(data),
            }
        }
        Ok(())
    }

    fn add_dyld_tables(&mut self, image: &Image<'_>) -> Result<()> {
        let mut trie = image.linkedit_data(LC_DYLD_EXPORTS_TRIE)?;
        if let Some(command) = image.command(LC_DYLD_INFO_ONLY).or(image.command(LC_DYLD_INFO)) {
            let (info, _) = object::from_bytes::<Opcodes<LE>>(command.bytes)
                .map_err(|()| error!(Malformed, "LC_DYLD_INFO is too short"))?;
            for (table, stream) in [
                (info.rebase_data(LE, self.file)?, Stream::Rebases),
                (info.bind_data(LE, self.file)?, Stream::Binds),
                (info.weak_bind_data(LE, self.file)?, Stream::Binds),
                (info.lazy_bind_data(LE, self.file)?, Stream::LazyBinds),
            ] {
                self.add(&table[..occupied::opcodes(table, stream).context(|| "dyld opcodes")?]);
            }
            if trie.is_empty() {
                trie = info.export_data(LE, self.file)?;
            }
        }
        let nodes = occupied::trie_nodes(trie).context(|| "the export trie")?;
        let rest = nodes.iter().map(|node| node.end).max().unwrap_or(0)..trie.len();
        self.add_parts(trie, nodes.into_iter().chain(occupied::is_end_of_trie(trie, rest.start).then_some(rest)));
        let chains = image.linkedit_data(LC_DYLD_CHAINED_FIXUPS)?;
        self.add_parts(chains, occupied::chained_fixups(chains).context(|| "chained fixups")?);
        Ok(())
    }

    fn add_code_tables(&mut self, image: &Image<'_>) -> Result<()> {
        let (starts, mut end) = (image.linkedit_data(LC_FUNCTION_STARTS)?, 0);
        while end < starts.len() && Uleb128::read(starts, &mut end).context(|| "LC_FUNCTION_STARTS")? != 0 {}
        self.add(&starts[..end]);
        self.add(image.linkedit_data(LC_DATA_IN_CODE)?.as_chunks::<8>().0.as_flattened());
        // These are copied as they are.
        self.add(image.linkedit_data(LC_DYLIB_CODE_SIGN_DRS)?);
        self.add(image.linkedit_data(LC_SEGMENT_SPLIT_INFO)?);
        Ok(())
    }

    fn add_symbols(&mut self, image: &Image<'_>) -> Result<()> {
        let symbols = Symbols::parse(image)?;
        self.add(symbols.entries.as_flattened());
        self.add(indirect_symbols(image)?.as_flattened());
        let strings = symbols.strings;
        let mut is_used = vec![0u64; strings.len().div_ceil(64)];
        for offset in symbols.iter().map(|symbol| symbol.name_offset as usize).filter(|&at| at < strings.len()) {
            is_used[offset / 64] |= 1 << (offset % 64);
        }
        // Offset 0 stands for no name, and linkers put a space there.
        let mut start = usize::from(strings.starts_with(b" \0"));
        while start < strings.len() {
            let end = memchr::memchr(0, &strings[start..]).map(|length| start + length);
            let is_dead_name = || end.is_some_and(|end| end == start || is_symbol_name(&strings[start..end]));
            if is_used[start / 64] >> (start % 64) & 1 == 0 && !is_dead_name() {
                break;
            }
            start = end.map_or(strings.len(), |end| end + 1);
        }
        self.add(&strings[..start]);
        Ok(())
    }

    fn add_signature(&mut self, signature: &Signature<'_>) -> Result<()> {
        const SUPERBLOB_HEADER_SIZE: usize = 12;
        const INDEX_ENTRY_SIZE: usize = 8;
        let space = &self.file[signature.space.clone()];
        self.add(&space[..SUPERBLOB_HEADER_SIZE + INDEX_ENTRY_SIZE * signature.blobs.len()]);
        for blob in &signature.blobs {
            match signature.directories.iter().find(|directory| directory.slot == blob.slot) {
                Some(directory) if !directory.has_pre_encryption_hashes => {
                    let field = |at| blob.bytes.pread_with::<u32>(at, BE);
                    let (version, identifier) = (field(8)?, field(20)? as usize);
                    let team = if version >= CS_SUPPORTSTEAMID.0 { field(48)? as usize } else { 0 };
                    let rest = blob.bytes.get(team..).filter(|_| team != 0).unwrap_or_default();
                    self.add(&rest[..memchr::memchr(0, rest).unwrap_or(0)]);
                    self.add(&blob.bytes[..identifier + directory.identifier.len()]);
                    self.add(directory.special_hashes);
                    self.add(directory.page_hashes);
                }
                _ => self.add(blob.bytes),
            }
        }
        let end = signature.blobs.last().map_or(signature.space.start, |blob| blob.offset + blob.bytes.len());
        let slack = &self.file[end..signature.space.end];
        let slack = &slack[..slack.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)];
        if !slack.is_empty() && memmem::find(&linker_hashes(&self.file[..signature.space.start]), slack).is_some() {
            self.add(slack);
        }
        Ok(())
    }

    /// The offset of the first byte that is neither claimed nor zero.
    fn first_unclaimed(mut self) -> Option<usize> {
        self.ranges.sort_unstable_by_key(|range| range.start);
        let mut end = 0;
        self.ranges.into_iter().chain(std::iter::once(self.file.len()..self.file.len())).find_map(|next| {
            let gap = end..next.start.max(end);
            end = end.max(next.end);
            self.file[gap.clone()].iter().position(|&byte| byte != 0).map(|index| gap.start + index)
        })
    }
}

/// The page hashes of a linker's signature. `codesign` writes over it in place, and may leave its end.
fn linker_hashes(code: &[u8]) -> Vec<u8> {
    const PAGE_SIZE: usize = 4096;
    HashKind::Sha256.of_pages(&Patched::new(code), &pages(PAGE_SIZE, code.len()))
}

/// Whether a string is spelt as a compiler spells a symbol, or an Objective-C method.
fn is_symbol_name(string: &[u8]) -> bool {
    let is_made_of =
        |text: &[u8], marks: &[u8]| text.iter().all(|byte| byte.is_ascii_alphanumeric() || marks.contains(byte));
    match string {
        [b'-' | b'+', b'[', method @ .., b']'] => is_made_of(method, b"_$:(). "),
        _ => NAME_PREFIXES.iter().any(|prefix| string.starts_with(prefix)) && is_made_of(string, b"_$."),
    }
}
