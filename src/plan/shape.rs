//! The sequence that an `adrp` begins, as far as its first users show.

use super::Kind;
use crate::addr::Addr;
use crate::arm64::{Effects, Flow, Insn, MemOp, Reg, ignores_register};
use crate::facts::{Body, Facts};
use crate::graph::Step;
use crate::read::Pos;

/// How many instructions are searched for the user of a page.
const USER_LIMIT: usize = 256;
/// How many instructions are searched for the user of a whole address.
pub const FOLLOWER_LIMIT: usize = 24;

#[derive(Clone, Copy)]
pub struct Shape {
    pub reg: Reg,
    pub page: Addr,
    /// The first instruction that adds an offset to the page.
    pub user: Option<Pos>,
    /// The address that the user builds or accesses, or the page if there is no user.
    pub referent: Addr,
    pub kind: Kind,
    /// Whether the user is an `add`, and an instruction soon after it adds a further offset to its result.
    pub may_fold: bool,
}

impl Shape {
    /// The shape of the sequence at `adrp`. `None` if that instruction is no longer an `adrp`.
    pub fn of(facts: &Facts<'_>, body: &Body<'_>, adrp: Pos) -> Option<Self> {
        let Insn::Adrp { rd: reg, page } = body.insn(adrp) else { return None };
        let Some(User { pos: user, insn, offset }) = first_user(body, adrp, reg) else {
            return Some(Self { reg, page, user: None, referent: page, kind: Kind::Other, may_fold: false });
        };
        let referent = page.offset(offset);
        let (kind, may_fold) = match insn {
            Insn::Add { rd, .. } => {
                let follower = follower(body, user, rd);
                (Kind::of_address(false, follower), follower.is_some())
            }
            Insn::Access { op: MemOp::LOAD_X, rt, .. } if facts.slots.holds(referent) => {
                (Kind::of_address(true, follower(body, user, rt)), false)
            }
            Insn::Access { op, .. } if op.is_load() => (Kind::AdrpLdr, false),
            _ => (Kind::AdrpStr, false),
        };
        Some(Self { reg, page, user: Some(user), referent, kind, may_fold })
    }
}

/// An instruction that adds `offset` to a page.
struct User {
    pos: Pos,
    insn: Insn,
    offset: i64,
}

/// The first reader of the page that `adrp` puts in `reg`, if all it does is add an offset.
#[inline]
fn first_user(body: &Body<'_>, adrp: Pos, reg: Reg) -> Option<User> {
    let as_user = |pos| {
        let insn = body.insn(pos);
        Some(User { pos, insn, offset: insn.offset_from(reg)? })
    };
    let adjacent = (adrp + 1 < body.range.end).then(|| as_user(adrp + 1)).flatten();
    let stop_at_reader =
        |pos, effects: Effects| if effects.reads.contains(reg) { Step::Stop(pos) } else { Step::Continue };
    adjacent.or_else(|| as_user(body.walk_forward(adrp, reg, &mut { USER_LIMIT }, stop_at_reader).ok()??))
}

/// The next instruction in a straight line that reads what `def` puts in `reg`, if all it does is add an offset.
#[inline]
pub fn follower(body: &Body<'_>, def: Pos, reg: Reg) -> Option<Insn> {
    for pos in (def + 1..body.range.end).take(FOLLOWER_LIMIT) {
        let word = body.word(pos);
        if ignores_register(word, reg) {
            continue;
        }
        if !matches!(Flow::of(word), Flow::Next | Flow::Branch(_)) {
            break;
        }
        let effects = Effects::of(word);
        if (effects.reads | effects.clobbers).contains(reg) {
            return Some(body.insn(pos)).filter(|insn| insn.offset_from(reg).is_some());
        }
    }
    None
}
