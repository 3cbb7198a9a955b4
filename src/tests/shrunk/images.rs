//! Changes to one word of a shrunk image, each with a witness that it changes the meaning.
//!
//! | What changes | Witness |
//! |---|---|
//! | How an address is built or used | The side-by-side run of `verify::mutation` |
//! | A branch or a pointer | It arrives at other bytes |
//! | Any other instruction | A full decoder reads another operation |
//! | A constant | A byte of it that was not zero, and so no padding, is another |
//! | A table or a header | The unwinder or the loader gets another answer from it |

use std::ops::Range;

use fastrand::Rng;
use gimli::UnwindSection;
use goblin::mach::MachO;
use goblin::mach::header::SIZEOF_HEADER_64;
use goblin::mach::load_command::LC_FUNCTION_STARTS;

use super::mutation::{Change, Flip, Kind, Mutant, Subject};
use super::{calls, offsets, sections, words};
use crate::Addr;
use crate::arm64::{Flow, Insn, NOP, disassemble, page_offset_field, pc_relative};
use crate::certificate::{Fate, Row};
use crate::read::Image;
use crate::read::runtime::{self, EhFrame, Fixups, Lsda, UnwindInfo, encoding};
use crate::tests::verify::mutation::{Pair, retarget};

/// The bits of an encoding that tell the frame. The others are unused, or a hint of where an FDE is.
const FRAME_BITS: u32 = 0x4f00_0f1f;
/// A branch is followed through so many thunks.
const MAX_JUMPS: usize = 8;

/// What some reader of an image finds. `None` if the table can no longer be read.
type Reading = Option<Vec<String>>;

/// Bytes of the file, and the reading that they decide.
struct Table {
    kind: Kind,
    offsets: Vec<usize>,
    read: fn(&Image<'_>, &[Addr]) -> Reading,
    truth: Reading,
}

pub struct Changer<'a> {
    before: Image<'a>,
    pub after: Image<'a>,
    runner: Pair<'a>,
    fixups: Fixups<'a>,
    code: Vec<(Addr, u32)>,
    bodies: Vec<(Addr, u32)>,
    calls: Vec<Addr>,
    /// The rows of data that the file holds.
    constants: Vec<Row>,
    /// Those that lie where an earlier one does.
    folded_constants: Vec<Row>,
    folded_functions: Vec<Row>,
    tables: Vec<Table>,
}

impl<'a> Changer<'a> {
    pub fn new(Subject { before, after, certificate }: &'a Subject) -> Self {
        let runner = Pair::new(after, after);
        let (before, after) = (Image::parse(before).unwrap(), Image::parse(after).unwrap());
        let instructions = words(&after).into_iter().filter(|(_, word)| !matches!(*word, 0 | NOP));
        let (bodies, code) = instructions.partition(|(at, _)| certificate.bodies.contains(at));
        let is_data = |row: &&Row| {
            before.section_at(row.old).is_some_and(|one| !one.is_code() && !one.is_zerofill() && !one.is_unwind_table())
        };
        let mut constants: Vec<_> = certificate.rows.iter().filter(is_data).copied().collect();
        constants.sort_by_key(|row| (row.new, u64::MAX - row.size));
        let mut end = Addr(0);
        let is_shared = |row: &&Row| {
            let earlier_end = end;
            end = end.max(row.new + row.size);
            row.new + row.size <= earlier_end
        };
        let is_folded = |row: &&Row| matches!(row.fate, Fate::Folded { .. });
        let calls: Vec<_> = calls(&after).filter(|&call| may_throw(&after, &certificate.bodies, call)).collect();
        Self {
            folded_constants: constants.iter().filter(is_shared).copied().collect(),
            folded_functions: certificate.rows.iter().filter(is_folded).copied().collect(),
            tables: tables(&after, &calls),
            fixups: Fixups::parse(&after).unwrap(),
            before,
            after,
            runner,
            code,
            bodies,
            calls,
            constants,
        }
    }

    pub fn mutant(&self, kind: Kind, random: &mut Rng) -> Option<Mutant> {
        match kind {
            Kind::Instruction => self.instruction(*random.choice(&self.code)?, random),
            Kind::Body => self.instruction(*random.choice(&self.bodies)?, random),
            Kind::Branch => self.branch(self.pick(random, is_branch)?, random),
            Kind::Page => self.address(self.pick(random, Insn::refers_by_pc)?, random),
            Kind::PageOffset => {
                let (page, _) = self.pick(random, |word| matches!(Insn::decode(word, Addr(0)), Insn::Adrp { .. }))?;
                let word = self.after.word_at(page + 4).filter(|&word| page_offset_field(word).is_some())?;
                self.address((page + 4, word), random)
            }
            Kind::Constant => self.constant(random.choice(&self.constants)?, random),
            Kind::FoldedConstant => self.constant(random.choice(&self.folded_constants)?, random),
            Kind::FalseFold => self.false_fold(random),
            Kind::Pointer => self.pointer(random),
            _ => self.table(self.tables.iter().find(|table| table.kind == kind)?, random),
        }
    }

    fn pick(&self, random: &mut Rng, is_wanted: impl Fn(u32) -> bool) -> Option<(Addr, u32)> {
        self.code[random.usize(..self.code.len())..].iter().find(|(_, word)| is_wanted(*word)).copied()
    }

    fn in_code(&self, (at, old): (Addr, u32), new: u32) -> Option<Mutant> {
        let description = format!("{at}: {} -> {}", disassemble(old, at), disassemble(new, at));
        Some(Mutant { change: Change::After(Flip { offset: self.after.offset_of(at)?, bits: old ^ new }), description })
    }

    fn instruction(&self, (at, old): (Addr, u32), random: &mut Rng) -> Option<Mutant> {
        let new = old ^ 1 << random.u8(..32);
        if is_branch(old) {
            return self.branch((at, old), random);
        }
        let has_witness = match Insn::decode(old, at) {
            Insn::Other => is_other_operation(old, new),
            _ => disarm64::decoder::decode(new).is_some() && self.runner.witness(at, new, random).is_some(),
        };
        self.in_code((at, old), new).filter(|_| has_witness)
    }

    fn address(&self, (at, old): (Addr, u32), random: &mut Rng) -> Option<Mutant> {
        let new = retarget(Insn::decode(old, at), random)?.encode(at)?;
        self.runner.witness(at, new, random)?;
        self.in_code((at, old), new)
    }

    fn branch(&self, (at, old): (Addr, u32), random: &mut Rng) -> Option<Mutant> {
        let (field, target) = (pc_relative(old)?, at.offset(Flow::distance(old)));
        // It misses by a little, or goes where another call does.
        let call = *random.choice(&self.calls)?;
        let other = self.after.word_at(call).filter(|&word| random.bool() && matches!(Flow::of(word), Flow::Call(_)));
        let miss = 4 * random.choice([-2, -1, 1, 2])?;
        let wrong = other.map_or(target.offset(miss), |word| call.offset(Flow::distance(word)));
        let mask = field.mask() as u32;
        let new = old & !mask | (((wrong - at) / 4) as u32) << mask.trailing_zeros() & mask;
        let differs = self.arrival(target)? != self.arrival(at.offset(Flow::distance(new)))?;
        self.in_code((at, old), new).filter(|_| differs)
    }

    /// The first word that does anything, from an address on.
    fn arrival(&self, start: Addr) -> Option<u32> {
        let next = |&at: &Addr| match (self.after.word_at(at)?, Flow::of(self.after.word_at(at)?)) {
            (NOP, _) => Some(at + 4),
            (_, Flow::Jump(distance)) => Some(at.offset(distance)),
            _ => None,
        };
        let at = std::iter::successors(Some(start), next).take(MAX_JUMPS).last()?;
        // Two of these may be the same at different places, or differ and mean the same.
        self.after.word_at(at).map(|word| word & !pc_relative(word).map_or(0, |field| field.mask() as u32))
    }

    /// The offset in a row of a byte that is neither zero nor part of a pointer.
    fn plain_byte(&self, row: &Row, random: &mut Rng) -> Option<u64> {
        let offset = random.u64(..row.size);
        let slot = Addr((row.new + offset).0 & !7);
        let is_pointer = self.fixups.rebase_at(slot).is_some() || !self.fixups.binds_at(slot).is_empty();
        (!is_pointer && *self.after.bytes_from(row.new + offset)?.first()? != 0).then_some(offset)
    }

    fn constant(&self, row: &Row, random: &mut Rng) -> Option<Mutant> {
        let (at, bits) = (row.new + self.plain_byte(row, random)?, 1 << random.u8(..8));
        let change = Change::After(Flip { offset: self.after.offset_of(at)?, bits });
        Some(Mutant { change, description: format!("the byte at {at} ^ {bits:#x}") })
    }

    fn false_fold(&self, random: &mut Rng) -> Option<Mutant> {
        let (at, bits) = if random.bool() {
            let row = random.choice(&self.folded_constants)?;
            (row.old + self.plain_byte(row, random)?, 1 << random.u8(..8))
        } else {
            let row = random.choice(&self.folded_functions)?;
            let (at, bits) = (row.old + (random.u64(..row.size) & !3), 1 << random.u8(..32));
            let word = self.before.word_at(at).filter(|&word| word != 0 && pc_relative(word).is_none())?;
            (Insn::decode(word, at) == Insn::Other && is_other_operation(word, word ^ bits)).then_some((at, bits))?
        };
        let change = Change::Before(Flip { offset: self.before.offset_of(at)?, bits });
        Some(Mutant { change, description: format!("the original at {at} ^ {bits:#x}") })
    }

    /// In every format of fixups, the low bits of a rebased pointer are those of its target.
    fn pointer(&self, random: &mut Rng) -> Option<Mutant> {
        let (rebase, other) = (random.choice(&self.fixups.rebases)?, random.choice(&self.fixups.rebases)?);
        let bits = if random.bool() { (rebase.target.0 ^ other.target.0) as u32 } else { 1 << random.u8(..16) };
        let content = |at: Addr| match self.after.section_at(at)?.is_code() {
            true => self.arrival(at),
            false => self.after.bytes_from(at)?.first_chunk().copied().map(u32::from_le_bytes),
        };
        let differs = content(rebase.target)? != content(Addr(rebase.target.0 ^ u64::from(bits)))?;
        let change = Change::After(Flip { offset: self.after.offset_of(rebase.place)?, bits });
        differs.then(|| Mutant { change, description: format!("the pointer at {} ^ {bits:#x}", rebase.place) })
    }

    fn table(&self, table: &Table, random: &mut Rng) -> Option<Mutant> {
        let flip = Flip { offset: *random.choice(&table.offsets)?, bits: 1 << random.u8(..8) };
        let mut file = self.after.data.to_vec();
        file[flip.offset..][..4].copy_from_slice(&flip.word_in(self.after.data));
        let reading = (table.read)(&Image::parse(&file).ok()?, &self.calls)?;
        let (was, is) = table.truth.as_ref()?.iter().zip(&reading).find(|(was, is)| was != is)?;
        let description = format!("the file at {:#x} ^ {:#x}: {was} -> {is}", flip.offset, flip.bits);
        Some(Mutant { change: Change::After(flip), description })
    }
}

/// No exception passes the call of an outlined body, unless that body ends by calling a function.
fn may_throw(image: &Image<'_>, bodies: &Range<Addr>, call: Addr) -> bool {
    let flow = |at| image.word_at(at).map_or(Flow::Trap, Flow::of);
    let Flow::Call(distance) = flow(call) else { return true };
    let mut at = call.offset(distance);
    while bodies.contains(&at) {
        match flow(at) {
            Flow::Next => at = at.offset(4),
            Flow::Jump(distance) => at = at.offset(distance),
            _ => return false,
        }
    }
    true
}

fn is_branch(word: u32) -> bool {
    matches!(Flow::of(word), Flow::Branch(_) | Flow::Jump(_) | Flow::Call(_))
}

fn is_other_operation(old: u32, new: u32) -> bool {
    let read = |word| disarm64::decoder::decode(word).map(|_| disassemble(word, Addr(0)));
    read(old).zip(read(new)).is_some_and(|(old, new)| old != new)
}

fn tables(image: &Image<'_>, calls: &[Addr]) -> Vec<Table> {
    let named = |names: &[&[u8]]| sections(image, |section| names.contains(&section.name));
    let starts = offsets(image, image.linkedit_data(LC_FUNCTION_STARTS).unwrap()).start;
    let for_dyld = image.segment("__LINKEDIT").unwrap().offset..starts;
    let commands: Range<usize> = 0..SIZEOF_HEADER_64 + image.header.sizeofcmds as usize;
    let table = |kind, offsets, read: fn(&Image<'_>, &[Addr]) -> Reading| Table {
        kind,
        offsets,
        read,
        truth: Some(read(image, calls).expect("the shrunk image can be read")),
    };
    vec![
        table(Kind::Lsda, named(&[b"__gcc_except_tab"]), handlers),
        table(Kind::Unwind, named(&[b"__unwind_info", b"__eh_frame"]), frames),
        table(Kind::Header, commands.collect(), mapping),
        table(Kind::Linkedit, for_dyld.collect(), fixups_and_exports),
    ]
}

/// For each call, where an exception lands and the first selector that is tried.
fn handlers(image: &Image<'_>, calls: &[Addr]) -> Reading {
    let mut found = vec![String::new(); calls.len()];
    for used in runtime::lsda_uses(&UnwindInfo::parse(image).ok()?, &EhFrame::parse(image).ok()?) {
        let lsda = Lsda::parse(image, used.lsda).ok()?;
        let sites: Vec<_> = lsda.call_sites(used.function.clone()).collect::<Result<_, _>>().ok()?;
        let actions = image.bytes_from(lsda.table_addr + lsda.table.len() as u64).unwrap_or_default();
        let first = calls.partition_point(|&call| call < used.function.start);
        for (index, &call) in calls.iter().enumerate().skip(first).take_while(|(_, call)| used.function.contains(call))
        {
            let Some(site) = sites.iter().find(|site| site.range.contains(&(call + 3))) else {
                found[index] = format!("{call} terminates");
                continue;
            };
            // A number has several encodings, so its value is what counts.
            let read = |action: u64| scroll::Sleb128::read(actions, &mut (action as usize)).ok();
            let selector = site.action.checked_sub(1).map_or(Some(0), read);
            found[index] = format!("{call} lands at {:x?}", site.landing_pad.map(|pad| (pad, selector)));
        }
    }
    Some(found)
}

/// For each call, how its frame is unwound, and with which personality and LSDA.
fn frames(image: &Image<'_>, calls: &[Addr]) -> Reading {
    let (info, table) = (UnwindInfo::parse(image).ok()?, EhFrame::parse(image).ok()?);
    let ((section, bases), mut context) = (table.gimli(), gimli::UnwindContext::new());
    let mut frame = |call: Addr| {
        let Some(entry) = info.entry_at(call) else { return Some(String::new()) };
        if entry.encoding & encoding::MODE_MASK != encoding::ARM64_DWARF {
            let personality = entry.lsda.and(info.personality(entry.encoding));
            return Some(format!("{call} {:#x} {personality:x?} {:x?}", entry.encoding & FRAME_BITS, entry.lsda));
        }
        let fde = table.fdes.iter().find(|fde| fde.function.contains(&call))?;
        let parsed = section.fde_from_offset(&bases, fde.offset.into(), gimli::EhFrame::cie_from_offset).ok()?;
        let row = parsed.unwind_info_for_address(&section, &bases, &mut context, call.0).ok()?;
        let mut saved: Vec<_> = row.registers().map(|rule| format!("{rule:?}")).collect();
        saved.sort();
        Some(format!("{call} {:?} {saved:?} {:x?}", row.cfa(), fde.lsda))
    };
    calls.iter().map(|&call| frame(call)).collect()
}

/// What the kernel and dyld map, load and start, as another parser reads it.
fn mapping(image: &Image<'_>, _: &[Addr]) -> Reading {
    let file = MachO::parse(image.data, 0).ok()?;
    let header = (file.header.cputype, file.header.filetype, file.header.flags);
    let mut found = vec![format!("header {header:x?}, entry {:#x}, libraries {:?}", file.entry, file.libs)];
    for segment in file.segments.iter() {
        let is_last = segment.name().ok()? == "__LINKEDIT";
        let size = (!is_last).then_some((segment.vmsize, segment.filesize));
        found.push(format!("segment {:x?}", (segment.vmaddr, segment.fileoff, size, segment.initprot, segment.flags)));
        let sections = segment.sections().ok()?.into_iter();
        found.extend(sections.map(|(one, _)| format!("section {:x?}", (one.addr, one.flags))));
    }
    Some(found)
}

fn fixups_and_exports(image: &Image<'_>, _: &[Addr]) -> Reading {
    let (fixups, exports) = (Fixups::parse(image).ok()?, runtime::exports(image).ok()?);
    let rebases = fixups.rebases.iter().map(|one| format!("rebase {} {}", one.place, one.target));
    let binds = fixups.binds.iter().map(|one| {
        format!("bind {} {} {} {}", one.place, one.import.library, one.import.name.escape_ascii(), one.addend)
    });
    let mut exports: Vec<_> =
        exports.iter().map(|one| format!("export {} {:x?}", one.name.escape_ascii(), one.target)).collect();
    exports.sort();
    Some(rebases.chain(binds).chain(exports).collect())
}
