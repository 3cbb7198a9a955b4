//! The sequence that an `adrp` begins, as far as its first users show.

use super::Kind;
use crate::addr::Addr;
use crate::arm64::{Insn, MemOp, Reg};
use crate::facts::{Body, Facts};
use crate::read::Pos;

/// Instructions searched for the user of a page.
const USER_LIMIT: usize = 256;
/// Instructions searched for the user of a whole address.
const ACCESS_LIMIT: usize = 16;

#[derive(Clone, Copy)]
pub struct Shape {
    pub reg: Reg,
    pub page: Addr,
    /// The first instruction that adds an offset to the page.
    pub user: Option<Pos>,
    /// The address that it builds or accesses; with no user, the page.
    pub referent: Addr,
    pub kind: Kind,
}

impl Shape {
    /// `None` once the `adrp` is gone.
    pub fn of(facts: &Facts<'_>, body: &Body<'_>, adrp: Pos) -> Option<Self> {
        let Insn::Adrp { rd: reg, page } = body.insn(adrp) else { return None };
        let Some((user, offset)) = first_user(body, adrp, reg, USER_LIMIT) else {
            return Some(Self { reg, page, user: None, referent: page, kind: Kind::Other });
        };
        let referent = page.offset(offset);
        let then =
            |reg, alone, load, store| match first_user(body, user, reg, ACCESS_LIMIT).map(|next| body.insn(next.0)) {
                Some(Insn::Access { op, .. }) if op.is_load() => load,
                Some(Insn::Access { .. }) => store,
                _ => alone,
            };
        let kind = match body.insn(user) {
            Insn::Add { rd, .. } => then(rd, Kind::AdrpAdd, Kind::AdrpAddLdr, Kind::AdrpAddStr),
            Insn::Access { op: MemOp::LOAD_X, rt, .. } if facts.slots.holds(referent) => {
                then(rt, Kind::AdrpLdrGot, Kind::AdrpLdrGotLdr, Kind::AdrpLdrGotStr)
            }
            Insn::Access { op, .. } if op.is_load() => Kind::AdrpLdr,
            _ => Kind::AdrpStr,
        };
        Some(Self { reg, page, user: Some(user), referent, kind })
    }
}

/// The first reader of what `def` puts in `reg`, if all it does is add an offset, and that offset.
pub fn first_user(body: &Body<'_>, def: Pos, reg: Reg, limit: usize) -> Option<(Pos, i64)> {
    let reader = body.find_reader(def, reg, limit, |_| true).ok()??;
    Some((reader, body.insn(reader).offset_from(reg)?))
}
