//! The encoding of each list of a [`Preserved`]. Every writer stands beside its reader.

use std::ops::Range;

use crate::addr::Addr;
use crate::error::{Result, bail, error};
use crate::preserve::codec::{Reader, Writer};
use crate::preserve::data::untagged;
use crate::preserve::targets::PackedTargets;
use crate::preserve::{Atom, DataAtom, DataFacts, DataTarget, Hint, HintKind, Owner, Preserved, Purpose};

pub(super) fn write(out: &mut Writer, preserved: &Preserved) {
    out.list(&preserved.owners, |out, owner| {
        out.bytes(owner.name.as_bytes());
        out.number(owner.subsections.into());
    });
    write_atoms(out, &preserved.atoms);
    write_ranges(out, &preserved.synthesized);
    write_hints(out, &preserved.hints);
    write_data_targets(out, &preserved.data_targets);
    write_ranges(out, &preserved.unnamed_data);
    write_instruction_targets(out, preserved.packed_targets());
    write_data(out, preserved.data.as_ref().expect("a sidecar is written from a map"));
}

pub(super) fn read(reader: &mut Reader, version: u32, purpose: Purpose) -> Result<Preserved> {
    let owners = reader.list(|reader| {
        Ok(Owner { name: String::from_utf8_lossy(reader.bytes()?).into_owned(), subsections: reader.number()? != 0 })
    })?;
    let atoms = read_atoms(reader, owners.len())?;
    let mut preserved = Preserved {
        synthesized: read_ranges(reader)?,
        hints: read_hints(reader, &atoms)?,
        data_targets: read_data_targets(reader)?,
        owners,
        atoms,
        ..Preserved::default()
    };
    if purpose == Purpose::Moving {
        preserved.unnamed_data = read_ranges(reader)?;
        preserved.instruction_targets = Some(read_instruction_targets(reader)?);
        preserved.data = (version >= 2).then(|| read_data(reader)).transpose()?;
    }
    Ok(preserved)
}

/// Writes an address that cannot come before `last`.
fn write_ascending(out: &mut Writer, last: &mut Addr, addr: Addr) {
    out.number((addr - std::mem::replace(last, addr)) as u64);
}

#[inline]
fn read_ascending(reader: &mut Reader, last: &mut Addr) -> Result<Addr> {
    *last = Addr(last.0.checked_add(reader.number()?).ok_or_else(|| error!(Malformed, "an address overflows"))?);
    Ok(*last)
}

fn write_atoms(out: &mut Writer, atoms: &[Atom]) {
    let mut last = Addr(0);
    out.list(atoms, |out, atom| {
        write_ascending(out, &mut last, atom.addr);
        write_ascending(out, &mut last, atom.range().end);
        out.number(atom.owner.into());
        out.number(u64::from(atom.section) << 1 | u64::from(atom.section_is_compiled));
        out.number(u64::from(atom.section_align) << 5 | u64::from(atom.align));
    });
}

fn read_atoms(reader: &mut Reader, owners: usize) -> Result<Vec<Atom>> {
    let mut last = Addr(0);
    reader.list(|reader| {
        let addr = read_ascending(reader, &mut last)?;
        let size = u32::try_from(read_ascending(reader, &mut last)? - addr).unwrap_or(0);
        let (owner, section, aligns): (u32, u16, u16) = (reader.narrow()?, reader.narrow()?, reader.narrow()?);
        if size == 0 || owner as usize >= owners {
            bail!(Malformed, "the atom at {addr} has no size or no owner");
        }
        let (align, section_align) = (aligns as u8 & 31, (aligns >> 5) as u8 & 31);
        Ok(Atom {
            addr,
            size,
            owner,
            section: (section >> 1) as u8,
            align,
            section_align,
            section_is_compiled: section & 1 == 1,
        })
    })
}

fn write_ranges(out: &mut Writer, ranges: &[Range<Addr>]) {
    let mut last = Addr(0);
    out.list(ranges, |out, range| {
        write_ascending(out, &mut last, range.start);
        out.number((range.end - range.start) as u64);
    });
}

fn read_ranges(reader: &mut Reader) -> Result<Vec<Range<Addr>>> {
    let mut last = Addr(0);
    reader.list(|reader| {
        let start = read_ascending(reader, &mut last)?;
        Ok(start..read_ascending(reader, &mut { start })?)
    })
}

fn write_hints(out: &mut Writer, hints: &[Hint]) {
    let mut last = Addr(0);
    out.list(hints, |out, hint| {
        out.number(
            ((hint.first() - std::mem::replace(&mut last, hint.first())) as u64) << 1 | (hint.kind() as u64 - 1),
        );
        hint.places().skip(1).for_each(|place| out.signed((place - last) / 4));
    });
}

fn read_hints(reader: &mut Reader, mut atoms: &[Atom]) -> Result<Vec<Hint>> {
    let mut last = Addr(0);
    reader.list(|reader| {
        let head = reader.number()?;
        let kind = HintKind::ALL[head as usize & 7];
        last = last + (head >> 3 << 2);
        let mut places = [last; 3];
        places[1] = last.offset(reader.signed()? << 2);
        places[2] = if kind.arity() == 3 { last.offset(reader.signed()? << 2) } else { places[1] };
        while atoms.first().is_some_and(|atom| atom.range().end <= last) {
            atoms = &atoms[1..];
        }
        let hint =
            Hint::new(kind, places).filter(|hint| atoms.first().is_some_and(|atom| hint.is_inside(&atom.range())));
        hint.ok_or_else(|| error!(Malformed, "the hint at {last} is not inside one atom"))
    })
}

fn write_data_targets(out: &mut Writer, targets: &[DataTarget]) {
    let (mut place, mut referent) = (Addr(0), Addr(0));
    out.list(targets, |out, target| {
        write_ascending(out, &mut place, target.place);
        out.number(
            u64::from(target.size == 8)
                | u64::from(target.addend != 0) << 1
                | u64::from(target.subtrahend.is_some()) << 2,
        );
        out.addr(&mut referent, target.referent);
        if target.addend != 0 {
            out.signed(target.addend);
        }
        if let Some(subtrahend) = target.subtrahend {
            out.signed(subtrahend - place);
        }
    });
}

fn read_data_targets(reader: &mut Reader) -> Result<Vec<DataTarget>> {
    let (mut place, mut referent) = (Addr(0), Addr(0));
    reader.list(|reader| {
        let (place, flags) = (read_ascending(reader, &mut place)?, reader.number()?);
        Ok(DataTarget {
            place,
            size: if flags & 1 == 0 { 4 } else { 8 },
            referent: reader.addr(&mut referent)?,
            addend: if flags & 2 == 0 { 0 } else { reader.signed()? },
            subtrahend: if flags & 4 == 0 { None } else { Some(place.offset(reader.signed()?)) },
        })
    })
}

fn write_instruction_targets(out: &mut Writer, targets: &PackedTargets) {
    let (mut first, mut end) = (Addr(0), 0);
    out.bytes(&targets.bytes);
    out.list(&targets.blocks, |out, block| {
        write_ascending(out, &mut first, block.0);
        out.number((block.1 - std::mem::replace(&mut end, block.1)) as u64);
    });
}

fn read_instruction_targets(reader: &mut Reader) -> Result<PackedTargets> {
    let (mut first, mut end, bytes) = (Addr(0), 0usize, reader.bytes()?);
    let blocks = reader.list(|reader| {
        let first = read_ascending(reader, &mut first)?;
        end = end.saturating_add(reader.narrow()?);
        if end > bytes.len() {
            bail!(Malformed, "a block of targets passes the end");
        }
        Ok((first, end))
    })?;
    Ok(PackedTargets { blocks, bytes: bytes.to_vec() })
}

fn write_data(out: &mut Writer, data: &DataFacts) {
    let [mut atom_start, mut place, mut bound] = [Addr(0); 3];
    out.list(&data.atoms, |out, atom| {
        write_ascending(out, &mut atom_start, atom.addr);
        out.number(atom.size.into());
        out.number(u64::from(atom.align) << 1 | u64::from(atom.is_anonymous));
    });
    out.list(&data.addends, |out, &(at, addend)| {
        write_ascending(out, &mut place, at);
        out.signed(addend);
    });
    out.list(&data.bounds, |out, &at| write_ascending(out, &mut bound, at));
    out.number(data.lacks_a_difference.into());
}

fn read_data(reader: &mut Reader) -> Result<DataFacts> {
    let [mut atom_start, mut place, mut bound] = [Addr(0); 3];
    let facts = DataFacts {
        atoms: reader.list(|reader| {
            let (addr, size, flags): (_, _, u8) =
                (read_ascending(reader, &mut atom_start)?, reader.narrow()?, reader.narrow()?);
            Ok(DataAtom { addr, size, align: flags >> 1 & 31, is_anonymous: flags & 1 == 1 })
        })?,
        addends: reader.list(|reader| Ok((read_ascending(reader, &mut place)?, untagged(reader.signed()?))))?,
        bounds: reader.list(|reader| read_ascending(reader, &mut bound))?,
        lacks_a_difference: reader.number()? != 0,
        ..DataFacts::default()
    };
    Ok(facts.indexed())
}
