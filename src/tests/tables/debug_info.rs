use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use gimli::{AttributeValue, EndianSlice, LittleEndian, Operation, UnwindContext, UnwindSection};
use goblin::mach::load_command::LC_UUID;

use super::{damaged, functions, instructions, load, random_map};
use crate::read::{Image, Symbols};
use crate::remap::{AddressMap, MapBuilder, rewrite_dsym};
use crate::{Addr, ErrorKind, Result};

type Reader<'a> = EndianSlice<'a, LittleEndian>;

fn section<'a>(dsym: &Image<'a>, id: gimli::SectionId) -> Reader<'a> {
    let mut name = id.name().replace('.', "__");
    name.truncate(16);
    EndianSlice::new(dsym.section("__DWARF", &name).map_or(&[], |section| section.data), LittleEndian)
}

/// Everything that a dSYM says about each instruction, and the addresses of its variables.
#[derive(Default)]
struct Facts {
    code: BTreeMap<Addr, Vec<String>>,
    variables: Vec<Addr>,
    return_addresses: Vec<Addr>,
}

impl Facts {
    fn of(dsym: &Image<'_>) -> gimli::Result<Self> {
        let mut facts = Self::default();
        let dwarf = gimli::Dwarf::load(|id| gimli::Result::Ok(section(dsym, id)))?;
        for header in dwarf.units() {
            let unit = dwarf.unit(header?)?;
            unit.line_program.iter().try_for_each(|program| facts.add_lines(program.clone()))?;
            facts.add_entries(unit.unit_ref(&dwarf))?;
        }
        for header in dwarf.debug_aranges.headers() {
            let header = header?;
            for entry in header.entries() {
                facts.add(entry?.range(), format!("unit {:?}", header.debug_info_offset()));
            }
        }
        facts.add_frames(gimli::DebugFrame::from(section(dsym, gimli::SectionId::DebugFrame)))?;
        Ok(facts)
    }

    fn add(&mut self, range: gimli::Range, fact: String) {
        for addr in instructions(Addr(range.begin)..Addr(range.end)) {
            self.code.entry(addr).or_default().push(fact.clone());
        }
    }

    fn add_lines(&mut self, program: gimli::IncompleteLineProgram<Reader<'_>>) -> gimli::Result<()> {
        let (mut rows, mut last) = (program.rows(), None::<gimli::LineRow>);
        while let Some((_, next)) = rows.next_row()? {
            if let Some(row) = last.replace(*next).filter(|row| !row.end_sequence()) {
                let flags = (row.is_stmt(), row.prologue_end(), row.epilogue_begin(), row.discriminator());
                let fact = format!("line {:?}", (row.file_index(), row.line(), row.column(), flags));
                self.add(gimli::Range { begin: row.address(), end: next.address() }, fact);
            }
        }
        Ok(())
    }

    fn add_entries(&mut self, unit: gimli::UnitRef<'_, Reader<'_>>) -> gimli::Result<()> {
        let mut entries = unit.entries();
        while let Some(entry) = entries.next_dfs()? {
            let mut ranges = unit.die_ranges(entry)?;
            while let Some(range) = ranges.next()? {
                self.add(range, format!("scope {:?}", entry.offset()));
            }
            if let Some(value) = entry.attr_value(gimli::DW_AT_call_return_pc) {
                self.return_addresses.extend(unit.attr_address(value)?.map(Addr));
            }
            match entry.attr_value(gimli::DW_AT_location) {
                Some(AttributeValue::LocationListsRef(offset)) => {
                    for location in unit.locations(offset)? {
                        let gimli::LocationListEntry { range, data } = location?;
                        let operations = data.operations(unit.encoding()).map_while(Result::ok);
                        let plain: Vec<_> = operations.filter(|op| !matches!(op, Operation::Address { .. })).collect();
                        self.add(range, format!("variable {:?} {plain:?}", entry.offset()));
                    }
                }
                Some(AttributeValue::Exprloc(expression)) => match expression.0.slice() {
                    // DW_OP_addr, and DW_OP_const8u with a thread-local operation.
                    [0x03, bytes @ ..] | [0x0e, bytes @ .., 0x9b | 0xe0] => {
                        self.variables.push(Addr(u64::from_le_bytes(*bytes.first_chunk().unwrap())));
                    }
                    _ => {}
                },
                _ => {}
            }
        }
        Ok(())
    }

    fn add_frames(&mut self, frames: gimli::DebugFrame<Reader<'_>>) -> gimli::Result<()> {
        let (bases, mut context) = (gimli::BaseAddresses::default(), UnwindContext::new());
        for entry in frames.entries(&bases) {
            let gimli::CieOrFde::Fde(fde) = entry? else { continue };
            let fde = fde.parse(gimli::DebugFrame::cie_from_offset)?;
            let mut rows = fde.rows(&frames, &bases, &mut context)?;
            while let Some(row) = rows.next_row()? {
                let fact = format!("frame {:?} {:?}", row.cfa(), row.registers().collect::<Vec<_>>());
                self.add(gimli::Range { begin: row.start_address(), end: row.end_address() }, fact);
            }
        }
        Ok(())
    }
}

/// Rewrites a dSYM for a copy of its image with another UUID, which is all that it takes from the map's result.
fn rewritten(dsym: &Image<'_>, image: &Image<'_>, map: &AddressMap) -> Result<Vec<u8>> {
    let mut new = image.data.to_vec();
    new[image.command(LC_UUID).unwrap().offset + 8..][..16].fill(7);
    rewrite_dsym(dsym, image, &Image::parse(&new)?, map, &[("_added", map.new_text().start)])
}

/// Puts the functions in a random order, after 16 bytes of new code, and deletes some instructions.
fn shuffled_map(image: &Image<'_>, seed: u64) -> AddressMap {
    let (mut random, functions) = (Rng::with_seed(seed), functions(image));
    let text = functions[0].start..functions[functions.len() - 1].end;
    let deleted: BTreeSet<_> = instructions(text.clone()).filter(|_| random.u8(..10) == 0).collect();
    let (mut order, mut places, mut end) = (functions.clone(), BTreeMap::new(), 16);
    random.shuffle(&mut order);
    for function in order {
        places.insert(function.start, end);
        end += 4 * instructions(function).filter(|addr| !deleted.contains(addr)).count() as u64;
    }
    let mut builder = MapBuilder::new(text.clone());
    for addr in instructions(text.clone()) {
        places.get(&addr).into_iter().for_each(|&offset| builder.place(offset));
        if deleted.contains(&addr) { builder.delete(4) } else { builder.keep(4) }
    }
    builder.place(end);
    builder.finish(text.start + 0x1_0040, 0x2_0000)
}

#[test]
fn every_instruction_keeps_its_line_scopes_variables_and_frame() {
    for (name, kinds) in [("tables/compact", "line scope variable unit"), ("tables/fdes", "line scope variable frame")]
    {
        let (data, dwarf) = (load(name), load(&format!("{name}.dwarf")));
        let (image, dsym) = (Image::parse(&data).unwrap(), Image::parse(&dwarf).unwrap());
        let old = Facts::of(&dsym).unwrap();
        assert!(kinds.split(' ').all(|kind| old.code.values().flatten().any(|fact| fact.starts_with(kind))));
        assert!(old.variables.len() >= 3 && !old.return_addresses.is_empty());
        for seed in 0..40 {
            let map = if seed < 20 { random_map(&image, &[], seed) } else { shuffled_map(&image, seed) };
            let out = rewritten(&dsym, &image, &map).unwrap();
            let new = Facts::of(&Image::parse(&out).unwrap()).unwrap();
            for addr in instructions(map.old_text()).filter(|&addr| map.fold_of(addr).is_none()) {
                for now in instructions(map.range(addr..addr + 4)) {
                    assert_eq!(new.code.get(&now), old.code.get(&addr), "{name}, seed {seed}, at {addr}");
                }
            }
            let added = &new.code[&map.new_text().start];
            assert!(
                added.len() == 3 && added.iter().all(|fact| !fact.starts_with("line")),
                "only its own unit: {added:?}"
            );
            assert_eq!(new.variables, old.variables.iter().map(|&addr| map.address(addr)).collect::<Vec<_>>());
            for (&before, &after) in old.return_addresses.iter().zip(&new.return_addresses) {
                assert!([map.end(before), map.start(before)].contains(&after));
            }
        }
    }
}

#[test]
fn the_new_dsym_has_the_new_uuid_and_symbols_and_the_old_name_index() {
    let (data, dwarf) = (load("tables/compact"), load("tables/compact.dwarf"));
    let (image, dsym) = (Image::parse(&data).unwrap(), Image::parse(&dwarf).unwrap());
    let map = random_map(&image, &[], 0);
    let out = rewritten(&dsym, &image, &map).unwrap();
    let out = Image::parse(&out).unwrap();
    assert_eq!(out.uuid(), Some([7; 16]));
    let listing = |dsym| -> Vec<_> {
        let symbols = Symbols::parse(dsym).unwrap();
        symbols.iter().filter_map(|symbol| Some((symbols.name(&symbol), symbol.addr()?))).collect()
    };
    let mut old = listing(&dsym);
    // The name of a folded function comes after that of its survivor.
    old.sort_by_key(|&(_, addr)| map.fold_of(addr).is_some());
    let mut expected: Vec<_> = old.into_iter().map(|(name, addr)| (name, map.address(addr))).collect();
    expected.push((b"_added", map.new_text().start));
    assert_eq!(listing(&out), expected);
    let [before, after] = [&dsym, &out].map(|file| file.section("__DWARF", "__apple_names").unwrap().data);
    assert_eq!(before, after);
}

#[test]
fn the_dsym_of_another_build_is_refused() {
    let (data, dwarf) = (load("tables/compact"), load("tables/fdes.dwarf"));
    let (image, dsym) = (Image::parse(&data).unwrap(), Image::parse(&dwarf).unwrap());
    assert_eq!(rewritten(&dsym, &image, &random_map(&image, &[], 0)).unwrap_err().kind(), ErrorKind::Mismatch);
}

#[test]
fn damaged_dsyms_give_errors() {
    let (mut random, mut errors) = (Rng::with_seed(1), 0);
    for name in ["tables/compact", "tables/fdes"] {
        let (data, dwarf) = (load(name), load(&format!("{name}.dwarf")));
        let image = Image::parse(&data).unwrap();
        let map = random_map(&image, &[], 0);
        let start = Image::parse(&dwarf).unwrap().segment("__DWARF").unwrap().offset;
        for round in 0..2000 {
            let copy = damaged(&dwarf, if round % 4 == 0 { 0..3000 } else { start..dwarf.len() }, &mut random);
            errors += usize::from(Image::parse(&copy).is_ok_and(|dsym| rewritten(&dsym, &image, &map).is_err()));
        }
    }
    assert!(errors > 500, "only {errors} were noticed");
}
