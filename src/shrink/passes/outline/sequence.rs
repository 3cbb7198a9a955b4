//! What a sequence may hold, and how its site then enters its body.

use super::items::Item;
use super::token::{Role, Token};
use crate::arm64::{Reg, stores_link};
use crate::shrink::model::op::BodyLink;

/// The most instructions in one sequence. A longer repeat is outlined in parts.
pub const MAX_LEN: usize = 128;

/// A sequence of instructions, which grows backwards from its last.
#[derive(Clone, Copy)]
pub struct Sequence {
    pub len: usize,
    pub last: Role,
    /// Whether the sequence holds a prologue's store of `x30`.
    stores_link: bool,
    /// Whether a branch in the sequence goes past its last instruction.
    skips_to_end: bool,
}

impl Sequence {
    #[inline]
    pub fn ending_in(token: Token) -> Self {
        Self { len: 1, last: token.role(), stores_link: stores_link(token.word()), skips_to_end: false }
    }

    /// Whether a sequence may end in `token`. A call of a body overwrites `x30`, so only a *tail*, a sequence that
    /// ends by leaving its function, may touch that register.
    pub fn may_end_in(token: Token) -> bool {
        match token.role() {
            Role::Exit => true,
            Role::Inner | Role::Call => !token.named().contains(Reg::LR),
            Role::Skip(_) => false,
        }
    }

    /// Whether `token` may come before the sequence's first instruction. A branch has to stay inside the sequence.
    pub fn may_follow(self, token: Token) -> bool {
        let is_tail = self.last == Role::Exit;
        let stays = token.skipped().is_none_or(|distance| distance <= self.len + usize::from(!is_tail));
        token.leads_on() && stays && self.len < MAX_LEN && (is_tail || !token.named().contains(Reg::LR))
    }

    /// The sequence that starts one instruction earlier, with `token`.
    #[inline]
    pub fn after(self, token: Token) -> Self {
        Self {
            len: self.len + 1,
            last: self.last,
            stores_link: self.stores_link | stores_link(token.word()),
            skips_to_end: self.skips_to_end | (token.skipped() == Some(self.len + 1)),
        }
    }

    pub fn of(items: &[Item]) -> Self {
        let mut tokens = items.iter().rev().map(|item| item.token);
        let last = Self::ending_in(tokens.next().expect("a sequence is not empty"));
        tokens.fold(last, Self::after)
    }

    /// Whether the sequence's body needs a `ret` of its own.
    pub fn returns(self) -> bool {
        self.last == Role::Inner || self.skips_to_end
    }

    /// How the site that holds `items` would enter the body, if it can.
    #[inline]
    pub fn link(self, items: &[Item]) -> Option<BodyLink> {
        let last = items.last()?;
        if self.last == Role::Exit {
            Some(BodyLink::Jump)
        } else if !self.returns() || last.link_is_dead_after {
            Some(if self.stores_link { BodyLink::Stashed } else { BodyLink::Call })
        } else if self.last == Role::Inner && !self.stores_link {
            let spare = items.iter().fold(last.spare, |spare, item| spare & !item.named);
            spare.checked_ilog2().map(|number| BodyLink::Saved(Reg(number as u8)))
        } else {
            None
        }
    }
}
