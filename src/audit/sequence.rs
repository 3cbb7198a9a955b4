//! Tells the kind and the referent of an `adrp` sequence from the original code.
//!
//! The answers only label entries and prove nothing, so it is enough to follow the fall-through path.

use super::builder::Target;
use super::listing::Word;
use super::referent::holds_slots;
use crate::addr::Addr;
use crate::arm64::{Effects, Flow, Insn, MemOp, NOP, Reg};
use crate::plan::Kind;
use crate::read::Image;

/// How many instructions are searched for the user of a register.
const SEARCH_LIMIT: usize = 64;

/// An instruction that adds an offset to a register.
struct User {
    addr: Addr,
    insn: Insn,
    offset: i64,
}

impl User {
    fn new(addr: Addr, word: u32, reg: Reg) -> Option<Self> {
        let insn = Insn::decode(word, addr);
        Some(Self { addr, insn, offset: insn.offset_from(reg)? })
    }

    /// The next reader of what the instruction at `def` puts in `reg`.
    fn after(image: &Image<'_>, def: Addr, reg: Reg) -> Option<Self> {
        let words =
            image.bytes_from(def + 4)?.as_chunks().0.iter().take(SEARCH_LIMIT).map(|word| u32::from_le_bytes(*word));
        let in_line = words.take_while(|&word| matches!(Flow::of(word), Flow::Next | Flow::Branch(_)));
        let (word, index) = in_line.zip(1..).find(|&(word, _)| {
            let effects = Effects::of(word);
            (effects.reads | effects.clobbers).contains(reg)
        })?;
        Self::new(def + index * 4, word, reg)
    }
}

/// The bytes that an instruction loads, if it is a load.
fn width(insn: Insn) -> Option<u8> {
    match insn {
        Insn::Access { op, .. } if op.is_load() => Some(1 << op.scale()),
        _ => None,
    }
}

/// The size of the load that uses the page of an `adrp`.
pub fn load_width(image: &Image<'_>, adrp: Word) -> Option<u8> {
    width(User::after(image, adrp.addr, Reg::rd(adrp.before))?.insn)
}

/// The kind and the referent of a run of changed words. `built` is the address that the first word built or
/// accessed, which is the referent if that word is no `adrp`.
pub fn classify(image: &Image<'_>, words: &[Word], built: Option<Addr>) -> (Kind, Option<Target>) {
    let first = words[0];
    let (addr, insn, referent) = match Insn::decode(first.before, first.addr) {
        Insn::Adrp { rd, page } => {
            let changed = || words[1..].iter().find_map(|word| User::new(word.addr, word.before, rd));
            let Some(user) = User::after(image, first.addr, rd).or_else(changed) else { return (Kind::Other, None) };
            (user.addr, user.insn, Some(page.offset(user.offset)))
        }
        insn => (first.addr, insn, built),
    };
    let follower = |reg| User::after(image, addr, reg).map(|user| user.insn);
    let in_slot = addr == first.addr || referent.and_then(|addr| image.section_at(addr)).is_some_and(holds_slots);
    let kind = kind_if_base_is_reused(words, referent).unwrap_or_else(|| match insn {
        Insn::Add { rd, .. } | Insn::Adr { rd, .. } => Kind::of_address(false, follower(rd)),
        Insn::Access { op: MemOp::LOAD_X, rt, .. } if in_slot => Kind::of_address(true, follower(rt)),
        Insn::Access { op, .. } if op.is_load() => Kind::AdrpLdr,
        Insn::Access { .. } => Kind::AdrpStr,
        _ => Kind::Other,
    });
    (kind, referent.map(|addr| (addr, width(insn))))
}

/// The kind of a rewrite that drops an `adrp` with nothing pc-relative in its place. Its user then counts from
/// a register that holds the same page already, or an address nearby.
fn kind_if_base_is_reused(words: &[Word], referent: Option<Addr>) -> Option<Kind> {
    let (first, referent) = (words[0], referent?);
    if first.after != NOP || !matches!(Insn::decode(first.before, first.addr), Insn::Adrp { .. }) {
        return None;
    }
    match words.iter().find(|word| word.after != NOP).map(|word| Insn::decode(word.after, word.addr)) {
        None => Some(Kind::AdrpAdrp),
        Some(Insn::Add { imm: offset, .. } | Insn::Access { offset, .. }) => {
            Some(if offset == referent - referent.page() { Kind::AdrpAdrp } else { Kind::NearBase })
        }
        Some(_) => None,
    }
}
