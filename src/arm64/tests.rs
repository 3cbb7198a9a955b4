//! The instruction model against `disarm64`, a full decoder generated from binutils' tables.
//!
//! That decoder names each operand but not its direction, so [`Operands`] adds the direction
//! from the mnemonic. It knows nothing of the bit patterns by which the model tells classes apart.

use std::collections::HashMap;
use std::ptr;

use disarm64::{InsnDisplay, InsnOpcode, Opcode, decoder};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rayon::prelude::*;

use super::{Effects, Flow, Insn, MemOp, Reg, RegSet, bits, ignores_register};
use crate::addr::Addr;

const PC: Addr = Addr(0x1_2345_6788);

/// A register field's lowest bit, and what to add to its value: 1 for the second of a pair.
type RegField = (u32, u8);

/// The general registers that one of the decoder's definitions names.
#[derive(Default)]
struct Operands {
    reads: Vec<RegField>,
    writes: Vec<RegField>,
    may_write: Vec<RegField>,
    /// It has an operand that these rules lack, so the model must not claim to know it.
    unruled: bool,
}

impl Operands {
    fn of(opcode: &Opcode) -> Self {
        let definition = opcode.definition();
        let is = |prefixes: &[&str]| prefixes.iter().any(|prefix| definition.mnemonic.starts_with(prefix));
        let mut found = Self::default();
        let mut previous = (String::new(), 0);
        for operand in definition.operands {
            let (class, mut kind) = (format!("{:?}", operand.class), format!("{:?}", operand.kind));
            if class == "ADDRESS" {
                found.add_address(&kind, opcode);
                continue;
            } else if !matches!(&*class, "INT_REG" | "MODIFIED_REG") {
                continue;
            }
            let field = match operand.bit_fields.first() {
                _ if kind == "PAIRREG" => {
                    kind = previous.0;
                    (previous.1, 1)
                }
                _ if kind.starts_with("Rm") => (16, 0),
                Some(field) => (u32::from(field.lsb), 0),
                None => (0, 0),
            };
            let (read, written) = match &*kind {
                "Rd" | "Rd_SP" => (is(&["movk", "bfm", "pac", "aut", "xpac"]) && !is(&["pacga"]), true),
                "Rt" | "Rt2" if is(&["ld", "swp", "mrs", "sysl"]) => (false, true),
                "Rs" if is(&["stx", "stlx"]) => (false, true),
                "Rs" if is(&["cas"]) => {
                    found.may_write.push(field);
                    (true, false)
                }
                "Rn" | "Rn_SP" | "Rm" | "Rm_SP" | "Rm_SFT" | "Rm_EXT" | "Ra" | "Rs" | "Rt" | "Rt2" => (true, false),
                _ => {
                    found.unruled = true;
                    (false, false)
                }
            };
            found.reads.extend(read.then_some(field));
            found.writes.extend(written.then_some(field));
            previous = (kind, field.0);
        }
        found
    }

    fn add_address(&mut self, kind: &str, opcode: &Opcode) {
        if kind.starts_with("ADDR_PCREL") || kind == "ADDR_ADRP" {
            return;
        }
        if kind.starts_with("SVE") || kind.starts_with("SME") {
            self.unruled = true;
            return;
        }
        // The decoder cannot print some of the newest pairs, but their class tells.
        let (text, class) = (opcode.to_string(), format!("{:?}", opcode.definition().class));
        let address = text.rsplit('[').next().unwrap();
        let writeback = address.contains("]!") || address.contains("], ") || class == "LDSTPAIR_INDEXED";
        self.reads.push((5, 0));
        self.reads.extend(matches!(kind, "ADDR_REGOFF" | "SIMD_ADDR_POST").then_some((16, 0)));
        self.writes.extend(writeback.then_some((5, 0)));
    }

    fn effects(&self, mnemonic: &str, word: u32) -> Effects {
        let set = |fields: &[RegField]| {
            let named = fields.iter().map(|&(low, next)| 1u64 << (Reg::at(word, low).0 + next));
            RegSet::from_bits(named.fold(0, |all, one| all | one) as u32)
        };
        let (link, none) = (RegSet::of(Reg::LR), RegSet::NONE);
        let (changed, written) = match (mnemonic, bits(word, 5, 7)) {
            _ if self.unruled => return Effects::UNKNOWN,
            ("svc" | "hvc" | "smc" | "retaa" | "retab", _) => return Effects::UNKNOWN,
            ("bl" | "blr", _) => (none, link),
            ("hint", 7 | 24..=31) => (link, none), // xpaclri, paciasp and relatives
            ("hint", 8 | 10 | 12 | 14 | 40) => (RegSet::span(16, 17), none), // pacia1716, chkfeat
            _ => (none, none),
        };
        let writes = set(&self.writes) | written;
        Effects { reads: set(&self.reads) | changed, writes, clobbers: writes | set(&self.may_write) | changed }
    }
}

fn flow_agrees(mnemonic: &str, word: u32) -> bool {
    let rn = Reg::at(word, 5);
    let flow = Flow::of(word);
    match mnemonic {
        "b" => matches!(flow, Flow::Jump(_)),
        "bl" => matches!(flow, Flow::Call(_)),
        "b.c" | "bc.c" | "cbz" | "cbnz" | "tbz" | "tbnz" => matches!(flow, Flow::Branch(_)),
        "br" | "braa" | "brab" | "braaz" | "brabz" => flow == Flow::JumpTo(rn),
        "blr" | "blraa" | "blrab" | "blraaz" | "blrabz" => flow == Flow::CallTo(rn),
        "ret" => flow == if rn == Reg::LR { Flow::Return } else { Flow::JumpTo(rn) },
        "retaa" | "retab" => flow == Flow::Return,
        "brk" if !matches!(bits(word, 5, 16), 1 | 1000 | 0x5500..=0x55ff | 0xc470..=0xc47f) => flow == Flow::Next,
        "brk" | "hlt" | "udf" => flow == Flow::Trap,
        _ if ["cb", "ret", "eret", "drps"].iter().any(|prefix| mnemonic.starts_with(prefix)) => flow == Flow::Unknown,
        _ => matches!(flow, Flow::Next | Flow::Unknown),
    }
}

#[derive(Default, Debug)]
struct Comparison {
    allocated: u64,
    /// Allocated words for which the model gives the decoder's own answer.
    exact: u64,
    /// One word of each mnemonic on which the model errs on the unsafe side.
    unsafe_words: HashMap<&'static str, String>,
}

impl Comparison {
    fn of(words: impl Iterator<Item = u32>) -> Self {
        let (mut result, mut rules) = (Self::default(), foldhash::HashMap::default());
        for (word, opcode) in words.filter_map(|word| Some((word, decoder::decode(word)?))) {
            let (definition, ours) = (opcode.definition(), Effects::of(word));
            let operands = rules.entry(ptr::from_ref(definition)).or_insert_with(|| Operands::of(&opcode));
            let theirs = operands.effects(definition.mnemonic, word);
            let missed =
                (theirs.reads - ours.reads) | (theirs.clobbers - ours.clobbers) | (ours.writes - theirs.writes);
            let overlooked = (theirs.reads | theirs.clobbers).iter().any(|reg| ignores_register(word, reg));
            if !missed.is_empty() || overlooked || !flow_agrees(definition.mnemonic, word) {
                let describe = || format!("{word:#010x} {opcode}: {ours:?} {:?}, not {theirs:?}", Flow::of(word));
                result.unsafe_words.entry(definition.mnemonic).or_insert_with(describe);
            }
            result.allocated += 1;
            result.exact += u64::from(ours == theirs && ours != Effects::UNKNOWN);
        }
        result
    }

    fn merge(mut self, other: Self) -> Self {
        self.unsafe_words.extend(other.unsafe_words);
        Self { allocated: self.allocated + other.allocated, exact: self.exact + other.exact, ..self }
    }

    /// "Reads everything" is always safe, so most answers have to be exact too.
    fn assert_safe_and_useful(&self) {
        println!("{} allocated words, {} classified exactly", self.allocated, self.exact);
        assert!(self.unsafe_words.is_empty(), "{:#?}", self.unsafe_words);
        assert!(self.exact > self.allocated / 10 * 8);
    }
}

fn random_words(count: usize) -> impl Iterator<Item = u32> {
    let mut random = fastrand::Rng::with_seed(1);
    (0..count).map(move |_| random.u32(..))
}

#[test]
fn classifies_a_sample_of_words_safely() {
    // Uniform words would almost never be a hint, a barrier or a branch through a register.
    let rare = (0xd503_2000..0xd503_4000).chain((0xd400_0000..0xd800_0000).step_by(1 << 10));
    Comparison::of(random_words(2_000_000).chain(rare)).assert_safe_and_useful();
}

#[test]
#[ignore = "takes minutes; run it with --release"]
fn classifies_every_word_safely() {
    let block = |top: u32| Comparison::of((0..1 << 24).map(|low| top << 24 | low));
    (0..256).into_par_iter().map(block).reduce(Comparison::default, Comparison::merge).assert_safe_and_useful();
}

#[test]
fn a_conversion_into_a_floating_point_register_writes_no_general_one() {
    assert_eq!(Effects::of(0x1e36_0057).writes, RegSet::NONE); // fcvtzs s23, from a scalar
}

#[test]
fn a_debugger_trap_goes_on_and_other_traps_do_not() {
    assert_eq!(Flow::of(0xd43e_0000), Flow::Next); // brk #0xf000
    assert_eq!(Flow::of(0xd420_02c0), Flow::Next); // brk #22
    assert_eq!(Flow::of(0xd420_0020), Flow::Trap); // brk #1
}

#[test]
fn finds_the_same_targets_as_the_full_decoder() {
    let mut compared = 0;
    for word in random_words(200_000) {
        let target = match (Flow::of(word), Insn::decode(word, PC)) {
            (Flow::Jump(distance) | Flow::Branch(distance) | Flow::Call(distance), _) => PC.offset(distance),
            (_, Insn::Adrp { page: target, .. } | Insn::Adr { target, .. } | Insn::Literal { target, .. }) => target,
            _ => continue,
        };
        let text = decoder::decode(word).expect("an allocated word").display_at(PC.0).to_string();
        assert!(text.ends_with(&format!("{:#x}", target.0)), "{word:#010x} {text}, not {target:?}");
        compared += 1;
    }
    assert!(compared > 20_000);
}

/// Some instructions have two encodings, so the word itself may differ.
#[test]
fn encoding_inverts_decoding() {
    for word in random_words(500_000) {
        let insn = Insn::decode(word, PC);
        let again = insn.encode(PC).map(|word| Insn::decode(word, PC));
        assert_eq!(again, (insn != Insn::Other).then_some(insn), "{word:#010x}");
    }
}

/// Small numbers, and those beside each power of two, where the fields' ranges end.
fn distance() -> impl Strategy<Value = i64> {
    let edge = (0u32..34, -17i64..=17, prop_oneof![Just(1i64), Just(-1)])
        .prop_map(|(bit, step, sign)| sign * (1i64 << bit) + step);
    prop_oneof![-5000i64..5000, edge]
}

fn mem_op() -> impl Strategy<Value = MemOp> {
    any::<u32>().prop_filter_map("a prefetch", |word| match Insn::decode(word & 0xc4c0_0000 | 0x3900_0000, PC) {
        Insn::Access { op, .. } => Some(op),
        _ => None,
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 20_000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn encodes_exactly_what_fits_and_decodes_it_again(rd in 0u8..32, rn in 0u8..32, op in mem_op(), n in distance()) {
        let (rd, rn, size) = (Reg(rd), Reg(rn), 1 << op.scale());
        let within = |bits: u32| (-1 << bits..1 << bits).contains(&n);
        let scaled = n % size == 0 && (0..4096).contains(&(n / size));
        let cases = [
            (Insn::Adr { rd, target: PC.offset(n) }, within(20)),
            (Insn::Adrp { rd, page: PC.page().offset(n << 12) }, within(20)),
            (Insn::Add { rd, rn, imm: n }, n.abs() < 1 << 12 || (n % 4096 == 0 && n.abs() < 1 << 24)),
            (Insn::Move { rd, rm: rn }, true),
            (Insn::Access { op, rt: rd, rn, offset: n }, scaled || within(8)),
            (Insn::Literal { op, rt: rd, target: PC.offset(n) }, op.is_load() && size >= 4 && n % 4 == 0 && within(20)),
        ];
        for (insn, fits) in cases {
            prop_assert_eq!(insn.encode(PC).map(|word| Insn::decode(word, PC)), fits.then_some(insn));
        }
    }
}
