//! Properties that hold for every row of the table.

use super::*;
use crate::addr::Addr;

fn all_rows() -> impl Iterator<Item = &'static Kind> {
    let scaled = [&macho_arm64::PAGEOFF12, &macho_arm64::GOT_LOAD_PAGEOFF12, &macho_arm64::TLVP_LOAD_PAGEOFF12];
    [macho_arm64::ROWS, macho_x86_64::ROWS, elf_arm::ROWS, factor::ROWS]
        .into_iter()
        .flatten()
        .copied()
        .chain(scaled.into_iter().flatten())
}

/// The edges of the field's range, the values around zero, and random ones between.
fn legal_values(field: &Field, random: &mut fastrand::Rng) -> Vec<i64> {
    let (low, high) = field.range().into_inner();
    let mut values = vec![low, low + field.align, high - field.align, high, -field.align, 0, field.align];
    values.extend((0..500).map(|_| random.i64(low..=high) >> random.u32(0..8)));
    values.into_iter().map(|value| value & -field.align).filter(|value| field.range().contains(value)).collect()
}

#[test]
fn decoding_inverts_encoding_and_other_bits_stay() {
    let mut random = fastrand::Rng::with_seed(1);
    for Kind { name, field, .. } in all_rows() {
        let stored = field.bits.iter().fold(0, |all, bits| all | (u64::MAX >> (64 - bits.len)) << bits.from) as i64;
        for value in legal_values(field, &mut random) {
            let before = random.u128(..).to_le_bytes();
            let mut after = before;
            field.write(&mut after, 3, value).unwrap();
            let expected = if matches!(field.check, Check::Either | Check::Truncate) { value & stored } else { value };
            assert_eq!(field.read(&after, 3), Ok(expected), "{name}");
            let changed = field.load(&before, 3).unwrap() ^ field.load(&after, 3).unwrap();
            assert_eq!(changed & !field.mask(), 0, "{name}");
            assert_eq!((&after[..3], &after[3 + field.size..]), (&before[..3], &before[3 + field.size..]), "{name}");
        }
    }
}

#[test]
fn values_past_the_edges_or_off_the_alignment_are_refused() {
    for Kind { name, field, .. } in all_rows() {
        let (low, high) = field.range().into_inner();
        for value in [low.checked_sub(field.align), high.checked_add(1)].into_iter().flatten() {
            assert_eq!(field.encode(0, value), Err(Misfit::OutOfRange { value, legal: low..=high }), "{name}");
        }
        if field.align > 1 {
            let value = field.align / 2;
            assert_eq!(field.encode(0, value), Err(Misfit::Misaligned { value, align: field.align }), "{name}");
        }
        assert_eq!(field.read(&[0; 8], 9 - field.size), Err(Misfit::Outside), "{name}");
    }
}

#[test]
fn solving_inverts_evaluating() {
    let mut random = fastrand::Rng::with_seed(2);
    for Kind { name, formula, .. } in all_rows().filter(|kind| kind.formula.target != Target::Nothing) {
        let [s, p, g, origin] = [(); 4].map(|()| Addr(random.u64(..)));
        let operands = Operands { s, a: random.i64(..), p, g, origin, t: false };
        let target = if formula.target == Target::Slot { g } else { s }.offset(operands.a);
        let expected = match formula.origin {
            Origin::Page => target.page(),
            Origin::OwnPage => Addr(target.0 & 0xfff),
            _ => target,
        };
        assert_eq!(formula.solve(formula.evaluate(&operands), p, origin), expected, "{name}");
    }
}

#[test]
fn relaxes_loads_and_nothing_else() {
    let operands = Operands { s: Addr(0x1234), p: Addr(0x1000), ..Operands::default() };
    let mut ldr = 0xf940_0041_u32.to_le_bytes(); // ldr x1, [x2]
    let kind = macho_arm64::lookup(6, 2, false, &ldr).unwrap();
    kind.relax(&mut ldr, 0).unwrap().apply(&mut ldr, 0, &operands).unwrap();
    assert_eq!(u32::from_le_bytes(ldr), 0x9108_d041); // add x1, x2, #0x234
    assert_eq!(kind.relax(&mut ldr, 0), Err(Misfit::Instruction { expected: "a 64-bit ldr" }));

    let mut mov = [0x48, 0x8b, 0x05, 0, 0, 0, 0]; // movq 0(%rip), %rax
    macho_x86_64::GOT_LOAD.relax(&mut mov, 3).unwrap().apply(&mut mov, 3, &operands).unwrap();
    assert_eq!(mov, [0x48, 0x8d, 0x05, 0x30, 2, 0, 0]); // leaq 0x230(%rip), %rax
    assert!(macho_x86_64::GOT_LOAD.relax(&mut mov, 1).is_err());
}

#[test]
fn an_overflow_names_place_kind_symbol_value_and_range() {
    let kind = &macho_arm64::BRANCH26;
    let misfit = kind.apply(&mut [0; 4], 0, &Operands { s: Addr(1 << 27), ..Operands::default() }).unwrap_err();
    assert_eq!(
        kind.error("a.o:(__text+0x4)", "_far", misfit).to_string(),
        "a.o:(__text+0x4): ARM64_RELOC_BRANCH26 to _far: value 134217728 is out of range [-134217728, 134217727]"
    );
}
