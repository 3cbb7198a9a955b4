//! `__debug_info`, patched in place, and the tables that its units own.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use foldhash::HashMap;
use gimli::constants::*;
use gimli::{Abbreviation, Attribute, AttributeValue, Dwarf, Section, SectionId, Unit, UnitHeader};
use rayon::prelude::*;
use scroll::{LE, Pwrite};

use super::lists::Lists;
use super::{abbreviations, address_tables, check_encoding, expression, lines, moved_ranges, moved_set};
use crate::addr::Addr;
use crate::emit::leb128::push_padded;
use crate::error::{Context, Result, bail, error};
use crate::remap::{AddressMap, Reader};

/// The offset of a function's own sequence in the line program.
const DW_AT_LLVM_STMT_SEQUENCE: DwAt = DwAt(0x3e0c);
const MACRO_HEADER_HAS_LINES: u8 = 0x02;

/// The tables of which each unit has a part.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Table {
    Lines,
    Ranges,
    Locations,
}

impl Table {
    fn section(self, version: u16) -> SectionId {
        match (self, version) {
            (Self::Lines, _) => SectionId::DebugLine,
            (Self::Ranges, ..5) => SectionId::DebugRanges,
            (Self::Ranges, _) => SectionId::DebugRngLists,
            (Self::Locations, ..5) => SectionId::DebugLoc,
            (Self::Locations, _) => SectionId::DebugLocLists,
        }
    }
}

/// A field of a unit that has to hold an offset into a table.
struct TableReference {
    /// The field's offset in the unit.
    field: usize,
    table: Table,
    /// The offset within the unit's own part of the table.
    offset: usize,
}

/// A rewritten unit, whose offsets count from its own parts of the tables.
struct Rewritten {
    version: u16,
    info: Vec<u8>,
    /// The unit's part of each table, in the order of [`Table`].
    parts: [Vec<u8>; 3],
    table_references: Vec<TableReference>,
    /// The offset of the unit's header in `__debug_macro`, which repeats the offset of its line program.
    macros: Option<usize>,
    /// The abbreviations that need a list of ranges in this unit.
    split: BTreeSet<u64>,
}

/// What the rewriting of every unit needs.
struct Shared<'r, 'a> {
    dwarf: &'r Dwarf<Reader<'a>>,
    map: &'r AddressMap,
    functions: &'r [Addr],
    /// The old code of each unit that `__debug_aranges` lists, by the unit's offset.
    code: HashMap<usize, Vec<gimli::Range>>,
    /// Bytes of tables that may still be read. Without this limit, damaged units could all name one long table.
    allowance: AtomicUsize,
}

/// The new content of `__debug_info` and of every section that it points into.
pub(super) fn rewrite<'a>(
    dwarf: &Dwarf<Reader<'a>>,
    data: impl Fn(SectionId) -> &'a [u8],
    map: &AddressMap,
    functions: &[Addr],
) -> Result<Vec<(SectionId, Vec<u8>)>> {
    use SectionId::*;
    let mut tables = [DebugLine, DebugRanges, DebugRngLists, DebugLoc, DebugLocLists].map(|id| (id, Vec::new()));
    let table_bytes = tables.iter().map(|&(id, _)| data(id).len()).sum::<usize>();
    // A unit that is split is read twice.
    let allowance = AtomicUsize::new(8 * table_bytes);
    let mut code = HashMap::<_, Vec<_>>::default();
    for header in dwarf.debug_aranges.headers() {
        let header = header.context(|| DebugAranges.name())?;
        code.entry(header.debug_info_offset().0).or_default().extend(address_tables::ranges_of(&header)?);
    }
    let shared = Shared { dwarf, map, functions, code, allowance };
    let headers: Vec<_> = dwarf.units().collect::<Result<_, _>>().context(|| "__debug_info")?;
    let rewrite = |header: &UnitHeader<Reader<'a>>| {
        shared.rewrite_unit(*header).context(|| format!("the DWARF unit at offset {:#x}", header.offset().0))
    };
    let units: Vec<_> = headers.par_iter().map(rewrite).collect();

    let (mut info, mut macros) = (Vec::with_capacity(data(DebugInfo).len()), data(DebugMacro).to_vec());
    let (mut abbreviations, mut copies) = (data(DebugAbbrev).to_vec(), HashMap::default());
    for (header, unit) in headers.iter().zip(units) {
        let mut unit = unit?;
        if !unit.split.is_empty() {
            let (old, key) = (header.debug_abbrev_offset().0, (unit.version, unit.split.clone()));
            let new = *copies.entry((old, key)).or_insert(abbreviations.len());
            if new == abbreviations.len() {
                let table = data(DebugAbbrev).get(old..).unwrap_or_default();
                abbreviations.extend(abbreviations::with_ranges(table, &unit.split, unit.version)?);
            }
            // The offset follows the length and the version, and from DWARF 5 on, two more bytes.
            unit.info.pwrite_with(new as u32, if unit.version >= 5 { 8 } else { 6 }, LE)?;
        }
        let starts = [Table::Lines, Table::Ranges, Table::Locations].map(|table| {
            let (_, section) = tables.iter_mut().find(|(id, _)| *id == table.section(unit.version)).expect("listed");
            section.extend_from_slice(&unit.parts[table as usize]);
            section.len() - unit.parts[table as usize].len()
        });
        for &TableReference { field, table, offset } in &unit.table_references {
            unit.info.pwrite_with((starts[table as usize] + offset) as u32, field, LE)?;
        }
        if let Some(header) = unit.macros
            && let Some([_, _, flags, lines @ ..]) =
                macros.get_mut(header..).and_then(|rest| rest.first_chunk_mut::<7>())
            && *flags & MACRO_HEADER_HAS_LINES != 0
        {
            *lines = (starts[Table::Lines as usize] as u32).to_le_bytes();
        }
        info.append(&mut unit.info);
    }
    Ok(tables.into_iter().chain([(DebugInfo, info), (DebugMacro, macros), (DebugAbbrev, abbreviations)]).collect())
}

impl<'a> Shared<'_, 'a> {
    fn rewrite_unit(&self, header: UnitHeader<Reader<'a>>) -> Result<Rewritten> {
        check_encoding(header.encoding())?;
        let unit = self.dwarf.unit(header)?;
        let mut lines = Vec::new();
        if let Some(program) = unit.line_program.clone() {
            self.spend(program.header().raw_program_buf().len())?;
            lines = lines::rewrite(program, *self.dwarf.debug_line.reader(), self.map, self.functions)?;
        }
        let mut patcher = Patcher::run(self, &unit, BTreeSet::new())?;
        if !patcher.found_split.is_empty() {
            patcher = Patcher::run(self, &unit, patcher.found_split)?;
        }
        let Patcher { info, ranges, locations, table_references, macros, split, .. } = patcher;
        Ok(Rewritten {
            version: header.version(),
            info,
            parts: [lines, ranges.finish(), locations.finish()],
            table_references,
            macros,
            split,
        })
    }

    fn spend(&self, bytes: usize) -> Result<()> {
        let spent = self.allowance.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(bytes));
        spent.map(drop).map_err(|_| error!(Malformed, "the units name far more lines and lists than there are"))
    }
}

/// Patches one unit, and writes its lists.
struct Patcher<'r, 'a> {
    shared: &'r Shared<'r, 'a>,
    unit: &'r Unit<Reader<'a>>,
    info: Vec<u8>,
    ranges: Lists<'r>,
    locations: Lists<'r>,
    /// The new offset of each list, by its old one.
    written: HashMap<(Table, usize), usize>,
    table_references: Vec<TableReference>,
    macros: Option<usize>,
    /// The abbreviations whose `DW_AT_high_pc` is written as `DW_AT_ranges`.
    split: BTreeSet<u64>,
    /// The abbreviations that this run finds to need `DW_AT_ranges`, so that the unit has to be patched again.
    found_split: BTreeSet<u64>,
    /// The new `DW_AT_low_pc` of the unit.
    base: Addr,
}

/// An attribute, and where the unit holds it.
type Field<'a> = (Attribute<Reader<'a>>, Range<usize>);

impl<'r, 'a> Patcher<'r, 'a> {
    fn run(shared: &'r Shared<'r, 'a>, unit: &'r Unit<Reader<'a>>, mut split: BTreeSet<u64>) -> Result<Self> {
        let mut entries = unit.entries_raw(None)?;
        let root = if entries.is_empty() { None } else { entries.read_abbreviation()? };
        let has = |name, forms: &[DwForm]| {
            let fits = |attribute: &gimli::AttributeSpecification| {
                attribute.name() == name && (forms.is_empty() || forms.contains(&attribute.form()))
            };
            root.is_some_and(|root| root.attributes().iter().any(fits))
        };
        // Units are often split, and detecting that in advance avoids a second run.
        if let Some(root) = root.filter(|_| has(DW_AT_high_pc, &abbreviations::WIDE_ENOUGH))
            && let Some(old) = shared.dwarf.unit_ranges(unit)?.next()?
            && moved_ranges(shared.map, Addr(old.begin)..Addr(old.end)).nth(1).is_some()
        {
            split.insert(root.code());
        }
        // Lists count from the unit's `DW_AT_low_pc`. If that is zero, they need no base-address entry, which
        // an older dsymutil could not read.
        let has_list = has(DW_AT_ranges, &[]) || root.is_some_and(|root| split.contains(&root.code()));
        let base =
            if has_list && has(DW_AT_low_pc, &[DW_FORM_addr]) { Addr(0) } else { shared.map.start(Addr(unit.low_pc)) };
        let lists = || Lists::new(shared.map, unit.encoding(), base);
        let old = &shared.dwarf.debug_info.reader().slice()[unit.header.offset().0..];
        let mut patcher = Self {
            shared,
            unit,
            info: old[..unit.header.length_including_self()].to_vec(),
            ranges: lists(),
            locations: lists(),
            written: HashMap::default(),
            table_references: Vec::new(),
            macros: None,
            split,
            found_split: BTreeSet::new(),
            base,
        };
        patcher.patch_entries().map(|()| patcher)
    }

    fn patch_entries(&mut self) -> Result<()> {
        let mut entries = self.unit.entries_raw(None)?;
        let mut fields = Vec::new();
        while !entries.is_empty() {
            let Some(abbreviation) = entries.read_abbreviation()? else { continue };
            fields.clear();
            for &specification in abbreviation.attributes() {
                if specification.form() == DW_FORM_indirect {
                    bail!(Refused, "{DW_FORM_indirect} is not supported");
                }
                let start = entries.next_offset().0;
                fields.push((entries.read_attribute(specification)?, start..entries.next_offset().0));
            }
            for field in &fields {
                let patched = if field.0.name() == DW_AT_high_pc {
                    self.patch_end(abbreviation, field, &fields)
                } else {
                    self.patch(abbreviation.tag(), field, &fields)
                };
                patched.context(|| field.0.name())?;
            }
        }
        Ok(())
    }

    #[expect(non_upper_case_globals, reason = "the names are DWARF's")]
    fn patch(&mut self, tag: DwTag, (attribute, place): &Field<'a>, siblings: &[Field<'a>]) -> Result<()> {
        let (map, name) = (self.shared.map, attribute.name());
        match attribute.value() {
            AttributeValue::Addr(old) => {
                let new = match (name, tag) {
                    (DW_AT_low_pc, DW_TAG_compile_unit) => self.base,
                    (DW_AT_call_return_pc, _) | (DW_AT_low_pc, DW_TAG_GNU_call_site) => map.end(Addr(old)),
                    _ => map.start(Addr(old)),
                };
                self.info.pwrite_with(new.0, place.start, LE)?;
            }
            AttributeValue::Exprloc(old) => {
                expression::rewrite(old, self.unit.encoding(), map, &mut self.info[place.end - old.0.len()..place.end]);
            }
            AttributeValue::DebugLineRef(_) => self.refer_to_table(place, Table::Lines, 0)?,
            AttributeValue::RangeListsRef(old) => self.refer_to_list(place, Table::Ranges, old.0)?,
            AttributeValue::LocationListsRef(old) => self.refer_to_list(place, Table::Locations, old.0)?,
            AttributeValue::DebugMacroRef(header) => self.macros = Some(header.0),
            AttributeValue::DebugRngListsIndex(_) | AttributeValue::DebugLocListsIndex(_) => {
                bail!(Refused, "lists that are named by index are not supported")
            }
            _ if name == DW_AT_LLVM_STMT_SEQUENCE => bail!(Refused, "offsets of line sequences are not supported"),
            value if name == DW_AT_entry_pc => {
                if let Some(offset) = value.udata_value() {
                    let low = self.low_pc(siblings)?;
                    let new = map.range(low..low + offset);
                    self.set_number(attribute.form(), place, (new.end - new.start) as u64)?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Writes the end of an entry's code, or the offset of a list if that code is no longer in one place.
    fn patch_end(
        &mut self,
        abbreviation: &Abbreviation,
        (attribute, place): &Field<'a>,
        siblings: &[Field<'a>],
    ) -> Result<()> {
        let (map, low) = (self.shared.map, self.low_pc(siblings)?);
        let high = match attribute.value() {
            AttributeValue::Addr(high) => Addr(high),
            // An index names an entry of `__debug_addr`, which is moved with the others.
            value => match value.udata_value() {
                Some(size) => low + size,
                None => return Ok(()),
            },
        };
        if self.split.contains(&abbreviation.code()) {
            // A unit's one range may span the code of many others.
            let is_unit = abbreviation.tag() == DW_TAG_compile_unit;
            let exact = self.shared.code.get(&self.unit.header.offset().0).filter(|code| is_unit && !code.is_empty());
            let list =
                self.push_ranges(exact.cloned().unwrap_or_else(|| vec![gimli::Range { begin: low.0, end: high.0 }]));
            self.info[place.clone()].fill(0);
            return self.refer_to_table(&(place.start..place.start + 4), Table::Ranges, list);
        }
        let (start, mut moved) = (map.start(low), moved_ranges(map, low..high));
        let (first, is_split) = (moved.next().unwrap_or(start..start), moved.next().is_some());
        if is_split || first.start != start {
            if !abbreviations::WIDE_ENOUGH.contains(&attribute.form()) {
                bail!(Refused, "its code was moved apart, and {} has no room to name a list", attribute.form());
            }
            self.found_split.insert(abbreviation.code());
            return Ok(());
        }
        let origin = if attribute.form() == DW_FORM_addr { Addr(0) } else { start };
        self.set_number(attribute.form(), place, (first.end - origin) as u64)
    }

    fn low_pc(&self, fields: &[Field<'a>]) -> Result<Addr> {
        let field = fields.iter().find(|(attribute, _)| attribute.name() == DW_AT_low_pc);
        let low = field.map(|(attribute, _)| self.shared.dwarf.attr_address(self.unit, attribute.value()));
        low.transpose()?.flatten().map(Addr).ok_or_else(|| error!(Refused, "there is no DW_AT_low_pc to count from"))
    }

    fn set_number(&mut self, form: DwForm, place: &Range<usize>, value: u64) -> Result<()> {
        let mut bytes = Vec::new();
        if form == DW_FORM_udata {
            push_padded(&mut bytes, value, place.len());
        } else if form != DW_FORM_sdata {
            bytes.extend(value.to_le_bytes());
            while bytes.len() > place.len() && bytes.pop_if(|byte| *byte == 0).is_some() {}
        }
        if bytes.len() != place.len() {
            bail!(Refused, "{value} does not fit its {form}");
        }
        self.info[place.clone()].copy_from_slice(&bytes);
        Ok(())
    }

    fn refer_to_table(&mut self, place: &Range<usize>, table: Table, offset: usize) -> Result<()> {
        if place.len() != 4 {
            bail!(Refused, "a section offset of {} bytes is not supported", place.len());
        }
        self.table_references.push(TableReference { field: place.start, table, offset });
        Ok(())
    }

    fn refer_to_list(&mut self, place: &Range<usize>, table: Table, old: usize) -> Result<()> {
        let new = match self.written.get(&(table, old)) {
            Some(&new) => new,
            None => self.copy_list(table, old)?,
        };
        self.written.insert((table, old), new);
        self.refer_to_table(place, table, new)
    }

    fn copy_list(&mut self, table: Table, old: usize) -> Result<usize> {
        let dwarf = self.shared.dwarf;
        if table == Table::Ranges {
            let ranges: Vec<_> = dwarf.ranges(self.unit, gimli::RangeListsOffset(old))?.collect::<Result<_, _>>()?;
            self.shared.spend(3 * ranges.len())?;
            return Ok(self.push_ranges(ranges));
        }
        let offset = self.locations.open();
        for entry in dwarf.locations(self.unit, gimli::LocationListsOffset(old))? {
            let gimli::LocationListEntry { range, data } = entry?;
            self.shared.spend(3 + data.0.len())?;
            let moved = moved_ranges(self.shared.map, Addr(range.begin)..Addr(range.end));
            moved.for_each(|range| self.locations.push(range, Some(data)));
        }
        self.locations.close();
        Ok(offset)
    }

    /// Writes a list for what is left of old ranges, and gives its offset.
    fn push_ranges(&mut self, old: Vec<gimli::Range>) -> usize {
        let offset = self.ranges.open();
        moved_set(self.shared.map, old).into_iter().for_each(|range| self.ranges.push(range, None));
        self.ranges.close();
        offset
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::remap::{MapBuilder, close_record, reader};

    fn record(section: &mut Vec<u8>, fields: &[&[u8]]) {
        let start = section.len();
        section.extend([&[0; 4], &fields.concat()[..]].concat());
        close_record(section, start);
    }

    #[test]
    fn the_header_of_each_units_macros_follows_its_line_program() {
        // A compile unit with DW_AT_stmt_list and DW_AT_macros, both offsets.
        let abbreviations = [1, 0x11, 0, 0x10, 0x17, 0x79, 0x17, 0, 0, 0];
        let (mut info, mut lines, mut macros) = (Vec::new(), Vec::new(), Vec::new());
        for _ in 0..2 {
            let [line_offset, macro_offset] = [&lines, &macros].map(|section| (section.len() as u32).to_le_bytes());
            record(&mut info, &[&[5, 0, 1, 8, 0, 0, 0, 0, 1], &line_offset, &macro_offset]);
            macros.extend([&[5, 0, MACRO_HEADER_HAS_LINES], &line_offset[..], &[0]].concat());
            // A header with no files, and then four times DW_LNS_negate_stmt, which makes no row and so is dropped.
            let header = [4, 0, 20, 0, 0, 0, 1, 1, 1, 0xfb, 14, 13, 0, 1, 1, 1, 1, 0, 0, 0, 1, 0, 0, 1, 0, 0];
            record(&mut lines, &[&header, &[6; 4]]);
        }
        let data = |id| match id {
            SectionId::DebugAbbrev => &abbreviations[..],
            SectionId::DebugInfo => &info,
            SectionId::DebugLine => &lines,
            SectionId::DebugMacro => &macros,
            _ => &[],
        };
        let dwarf = Dwarf::load(|id| gimli::Result::Ok(reader(data(id)))).unwrap();
        let sections = rewrite(&dwarf, data, &MapBuilder::new(Addr(0)..Addr(0)).finish(Addr(0), 0), &[]).unwrap();
        let new = |wanted| &sections.iter().find(|(id, _)| *id == wanted).unwrap().1;

        assert_eq!((macros[8 + 3], new(SectionId::DebugLine).len()), (34, 60));
        assert_eq!(new(SectionId::DebugMacro), &[5, 0, 2, 0, 0, 0, 0, 0, 5, 0, 2, 30, 0, 0, 0, 0]);
        assert_eq!(new(SectionId::DebugInfo)[21 + 13], 30, "the unit names the same program");
    }
}
