use std::ops::Range;

use fastrand::Rng;
use goblin::mach::constants::cputype::{CPU_TYPE_ARM64, CPU_TYPE_X86_64};

use super::load;
use crate::emit::{self, ChainLayout, FunctionUnwind, Linkedit, PointerFormat, SymbolTable, Table};
use crate::read::runtime::*;
use crate::read::{self, DataInCode, Image, Symbols};
use crate::{Addr, Patched};
use goblin::mach::load_command::{LC_CODE_SIGNATURE, LC_SEGMENT_64};

fn segments(image: &Image<'_>) -> Vec<Range<Addr>> {
    image.segments.iter().map(read::Segment::range).collect()
}

/// `image` with some pointers changed and some tables replaced.
fn rebuilt(image: &Image<'_>, pointers: &[(Addr, u64)], tables: Vec<(Table, Vec<u8>)>) -> Vec<u8> {
    let mut linkedit = Linkedit::of(image).unwrap();
    tables.into_iter().for_each(|(table, bytes)| linkedit.set(table, bytes));
    let start = image.segment("__LINKEDIT").unwrap().offset;
    let mut patched = Patched::new(image.data);
    pointers.iter().for_each(|(place, word)| patched.put(image.offset_of(*place).unwrap(), &word.to_le_bytes()));
    let mut out = patched.to_vec();
    let place = linkedit.place(start, None, 0x4000).unwrap();
    out.resize(out.len().max(place.file_size()), 0);
    linkedit.write(&mut out, &place).unwrap();
    // The old signature is kept, so the commands that cover it are put back.
    for command in image.commands.iter().filter(|command| matches!(command.kind, LC_SEGMENT_64 | LC_CODE_SIGNATURE)) {
        out[command.offset..][..command.bytes.len()].copy_from_slice(command.bytes);
    }
    out
}

/// Runs and strides of rebases, with binds between them, all over the data segments.
fn random_fixups(image: &Image<'_>, kinds: &[BindKind], random: &mut Rng) -> Fixups<'static> {
    const NAMES: [&[u8]; 3] = [b"_a", b"_ab", b"_\xff"];
    let (largest_addend, last_library) = ([255, 1 << 20, 1 << 40][random.usize(..3)], [20, 400][random.usize(..2)]);
    let mut fixups = Fixups::default();
    for segment in ["__DATA_CONST", "__DATA"].map(|name| image.segment(name).unwrap()) {
        let (mut place, mut stride) = (segment.addr + 8 * random.u64(..3), 8);
        while place + 8 <= segment.addr + segment.data.len() as u64 {
            if random.u8(..8) != 0 {
                fixups.rebases.push(Rebase { place, target: image.base() + random.u64(..1 << 30), tag: random.u8(..) });
            } else {
                let (kind, name) = (kinds[random.usize(..kinds.len())], NAMES[random.usize(..3)]);
                let import = match kind {
                    BindKind::Weak => Import { library: -3, name, weak_import: false },
                    _ => Import { library: random.i32(-2..last_library), name, weak_import: random.bool() },
                };
                let addend = if largest_addend == 255 { random.i64(0..256) } else { random.i64(..) % largest_addend };
                fixups.binds.push(Bind {
                    place,
                    import,
                    addend: if kind == BindKind::Lazy { 0 } else { addend },
                    kind,
                });
            }
            if random.u8(..12) == 0 {
                stride = [8, 8, 8, 12, 16, 24, 200][random.usize(..7)];
            }
            place = place + stride;
        }
    }
    fixups
}

#[test]
fn opcodes_read_back() {
    let data = load("sample/lld-nohints");
    let image = Image::parse(&data).unwrap();
    let segments = segments(&image);
    for seed in 0..50 {
        let kinds = [BindKind::Eager, BindKind::Lazy, BindKind::Weak];
        let fixups = random_fixups(&image, &kinds, &mut Rng::with_seed(seed));
        let emit::LazyBinds { opcodes: lazy, offsets } = emit::lazy_bind_opcodes(&fixups.binds, &segments).unwrap();
        assert!(offsets[1..].iter().all(|&offset| lazy[offset as usize - 2..].starts_with(&[0x90, 0])));
        let tables = vec![
            (Table::Rebase, emit::rebase_opcodes(&fixups.rebases, &segments).unwrap()),
            (Table::Bind, emit::bind_opcodes(&fixups.binds, &segments).unwrap()),
            (Table::WeakBind, emit::weak_bind_opcodes(&fixups.binds, &[b"_aa"], &segments).unwrap()),
            (Table::LazyBind, lazy),
        ];
        let pointers: Vec<_> = fixups.rebases.iter().map(|rebase| (rebase.place, rebase.pointer())).collect();
        let out = rebuilt(&image, &pointers, tables);
        assert!(Fixups::parse(&Image::parse(&out).unwrap()).unwrap() == fixups, "seed {seed}");
    }
}

#[test]
fn chains_read_back() {
    let data = load("sample/chained");
    let image = Image::parse(&data).unwrap();
    for seed in 0..50 {
        let mut random = Rng::with_seed(seed);
        let mut fixups = random_fixups(&image, &[BindKind::Eager, BindKind::Weak], &mut random);
        fixups.rebases.retain(|rebase| rebase.place.0 % 0x1000 != 0xffc);
        fixups.binds.retain(|bind| bind.place.0 % 0x1000 != 0xffc);
        let format = [PointerFormat::Address, PointerFormat::Offset][random.usize(..2)];
        let page_size = [0x1000, 0x4000][random.usize(..2)];
        let layout = ChainLayout { segments: &segments(&image), base: image.base(), page_size, format };
        let mut pointers = Vec::new();
        let table = emit::chained_fixups(&fixups, &layout, |place, word| pointers.push((place, word))).unwrap();
        let out = rebuilt(&image, &pointers, vec![(Table::ChainedFixups, table)]);
        let out = Image::parse(&out).unwrap();
        assert!(Fixups::parse(&out).unwrap() == fixups, "seed {seed}");
        assert_eq!(ChainLayout::style_of(&out), Some((page_size, format)));
    }
}

#[test]
fn pointers_that_no_chain_can_link_are_refused() {
    let segments = [Addr(0x4000)..Addr(0xc000), Addr(0xc000)..Addr(0xd000)];
    let layout = ChainLayout { segments: &segments, base: Addr(0), page_size: 0x4000, format: PointerFormat::Offset };
    for places in [[0x4000, 0x4004], [0x4000, 0x400a], [0x4000, 0x7ffc], [0x4000, 0xd000]] {
        let rebases = places.map(|place| Rebase::new(Addr(place), 0)).to_vec();
        assert!(emit::chained_fixups(&Fixups { rebases, binds: Vec::new() }, &layout, |_, _| {}).is_err());
    }
}

#[test]
fn exports_read_back() {
    let data = load("sample/library.dylib");
    let image = Image::parse(&data).unwrap();
    let mut random = Rng::with_seed(1);
    for count in [0, 1, 2, 30, 5000] {
        let mut export = || {
            let addr = image.base() + (random.u64(..) >> random.u32(24..64));
            let (flags, target) = [
                (0, ExportTarget::Address(addr)),
                (Export::WEAK_DEFINITION | Export::THREAD_LOCAL, ExportTarget::Address(addr)),
                (Export::ABSOLUTE, ExportTarget::Absolute(addr.0)),
                (0x08, ExportTarget::Reexport { library: 300, name: &[b'x'; 200] }),
                (0x10, ExportTarget::Resolver { stub: addr, resolver: addr + 4 }),
            ][random.usize(..5)];
            let name: Vec<_> = (0..random.u8(1..12)).map(|_| b"ab_\xff"[random.usize(..4)]).collect();
            Export { name: name.into(), flags, target }
        };
        let mut all: Vec<_> = (0..count).map(|_| export()).collect();
        all.sort_by(|a, b| a.name.cmp(&b.name));
        all.dedup_by(|a, b| a.name == b.name);
        let reversed: Vec<_> = all.iter().rev().cloned().collect();
        let out = rebuilt(&image, &[], vec![(Table::Exports, emit::export_trie(&reversed, image.base()).unwrap())]);
        assert_eq!(exports(&Image::parse(&out).unwrap()).unwrap(), all);
    }
}

#[test]
fn symbols_and_code_tables_read_back() {
    let data = load("sample/lld-nohints");
    let image = Image::parse(&data).unwrap();
    let (base, old) = (image.base(), Symbols::parse(&image).unwrap());
    let mut table = SymbolTable::with_capacity(0, 0);
    old.iter().for_each(|symbol| _ = table.push(old.name(&symbol), symbol));
    let emit::EncodedSymbols { entries, strings } = table.finish();
    let marked = [DataInCode { range: base + 0x800..base + 0x810, kind: 4 }];
    let tables = vec![
        (Table::Symbols, entries),
        (Table::Strings, strings),
        (Table::FunctionStarts, emit::function_starts([base + 4, base + 4, base + 0x10_0000], base)),
        (Table::DataInCode, emit::data_in_code(&marked, base).unwrap()),
    ];
    let out = rebuilt(&image, &[], tables);
    let out = Image::parse(&out).unwrap();
    let listing = |symbols: Symbols| -> Vec<_> {
        let named = |symbol| (symbols.name(&symbol).to_vec(), read::Symbol { name_offset: 0, ..symbol });
        symbols.iter().map(named).collect()
    };
    assert_eq!(listing(Symbols::parse(&out).unwrap()), listing(old));
    assert_eq!(read::function_starts(&out).unwrap(), [base + 4, base + 0x10_0000]);
    assert_eq!(read::data_in_code(&out).unwrap(), marked);
    assert_eq!(read::indirect_symbols(&out).unwrap(), read::indirect_symbols(&image).unwrap());
}

#[test]
fn linkedit_is_laid_out_as_ld64_does() {
    for name in ["sample/ld64-nohints", "sample/chained-ld64", "sample/plugin.bundle", "tables/compact"] {
        let data = load(name);
        assert!(rebuilt(&Image::parse(&data).unwrap(), &[], Vec::new()) == data, "{name}");
    }
}

#[test]
fn another_reader_finds_each_function_in_unwind_info() {
    let base = Addr(0x1_0000_0000);
    // Enough functions, encodings and distance to end a page for each of the three reasons.
    for (seed, encodings, longest) in [(0, 3, 64), (1, 2000, 64), (2, 3, 1 << 18)] {
        let (mut random, mut end) = (Rng::with_seed(seed), base + 0x1000);
        let mut function = |_| {
            let (start, catches) = (end, random.u8(..4) == 0);
            end = end + 4 * random.u64(1..longest);
            let personality = catches.then(|| base + 8 * random.u64(1..4));
            let encoding = encoding::ARM64_FRAME | random.u32(..encodings);
            FunctionUnwind { start, encoding, personality, lsda: catches.then(|| start + 1) }
        };
        let functions: Vec<_> = (0..5000).map(&mut function).collect();
        let table = emit::unwind_info(&functions, end, base, CPU_TYPE_ARM64).unwrap();
        let theirs = macho_unwind_info::UnwindInfo::parse(&table).unwrap();
        let ours = UnwindInfo::from_bytes(&table, base).unwrap();
        assert_eq!(theirs.address_range(), 0x1000..(end - base) as u32);
        for function in functions {
            let word = theirs.lookup((function.start - base) as u32).unwrap().unwrap().opcode;
            assert_eq!(word & 0x0fff_ffff, function.encoding);
            assert_eq!(word & encoding::HAS_LSDA != 0, function.lsda.is_some());
            let entry = ours.entry_at(function.start).unwrap();
            assert_eq!(
                (entry.encoding, entry.lsda, ours.personality(word)),
                (word, function.lsda, function.personality)
            );
        }
    }
}

#[test]
fn an_lsda_is_ignored_if_its_entry_lacks_the_bit_for_it() {
    let function =
        FunctionUnwind { start: Addr(4), encoding: encoding::ARM64_FRAME, personality: None, lsda: Some(Addr(64)) };
    let mut table = emit::unwind_info(&[function], Addr(8), Addr(0), CPU_TYPE_ARM64).unwrap();
    let lsda = |table: &[u8]| UnwindInfo::from_bytes(table, Addr(0)).unwrap().entries[0].lsda;
    assert_eq!(lsda(&table), Some(Addr(64)));
    let with_bit = (encoding::ARM64_FRAME | encoding::HAS_LSDA).to_le_bytes();
    let word = table.as_chunks_mut().0.iter_mut().find(|word| **word == with_bit).unwrap();
    *word = encoding::ARM64_FRAME.to_le_bytes();
    assert_eq!(lsda(&table), None);
}

#[test]
fn entries_merge_unless_the_unwinder_needs_the_function_start() {
    let entries = |encoding, cpu_type| {
        let functions =
            [4, 8].map(|start| FunctionUnwind { start: Addr(start), encoding, personality: None, lsda: None });
        let table = emit::unwind_info(&functions, Addr(12), Addr(0), cpu_type).unwrap();
        UnwindInfo::from_bytes(&table, Addr(0)).unwrap().entries.len()
    };
    assert_eq!([0x0200_0000, 0x0300_0000, 0x0400_0000].map(|word| entries(word, CPU_TYPE_ARM64)), [1, 2, 1]);
    assert_eq!([0x0200_0000, 0x0300_0000, 0x0400_0000].map(|word| entries(word, CPU_TYPE_X86_64)), [1, 2, 2]);
}
