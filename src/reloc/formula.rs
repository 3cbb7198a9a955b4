//! What a relocation computes, in the letters that the ABI documents use.

use std::fmt;

use crate::addr::Addr;

/// The quantities that a [`Formula`] may use. Those it does not name can stay at their defaults.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Operands {
    /// `S`: the referent, or the stub or veneer that stands in for it.
    pub s: Addr,
    /// `A`: the addend.
    pub a: i64,
    /// `P`: the place being relocated.
    pub p: Addr,
    /// `G`: the referent's slot in the GOT, or among the thread-local pointers.
    pub g: Addr,
    /// What [`Origin::Named`] stands for, such as a subtractor's symbol.
    pub origin: Addr,
    /// `T`: whether the referent is a Thumb function.
    pub t: bool,
}

/// The address that a formula starts from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// The kind only marks a place.
    Nothing,
    /// `S + A`.
    Symbol,
    /// `(S + A) | T`.
    Interworking,
    /// `G + A`.
    Slot,
}

/// What a formula measures its target from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Zero,
    /// `P + n`: what the program counter reads as while the instruction runs.
    Place(i8),
    /// `Pa`, which is `P` rounded down to a word.
    AlignedPlace,
    /// The distance from the 4 KiB page of `P` to the target's page.
    Page,
    /// The start of the target's own page.
    OwnPage,
    /// [`Operands::origin`], which the ABI calls by this name.
    Named(&'static str),
}

/// A target less an origin. Every relocation of every supported system has this shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Formula {
    pub target: Target,
    pub origin: Origin,
}

impl Formula {
    #[inline]
    pub fn evaluate(&self, operands: &Operands) -> i64 {
        let target = match self.target {
            Target::Nothing => return 0,
            Target::Symbol => operands.s.offset(operands.a),
            Target::Interworking => Addr(operands.s.offset(operands.a).0 | u64::from(operands.t)),
            Target::Slot => operands.g.offset(operands.a),
        };
        match self.origin {
            Origin::Page => target.page() - operands.p.page(),
            Origin::OwnPage => target - target.page(),
            _ => target - self.start(operands.p, operands.origin),
        }
    }

    /// The inverse of [`Formula::evaluate`]: the target (`S + A` or `G + A`) that gives `value` at
    /// `p`. A page formula gives only the target's page, and a page offset only its low 12 bits.
    #[inline]
    pub fn solve(&self, value: i64, p: Addr, origin: Addr) -> Addr {
        self.start(p, origin).offset(value)
    }

    #[inline]
    fn start(&self, p: Addr, origin: Addr) -> Addr {
        match self.origin {
            Origin::Zero | Origin::OwnPage => Addr(0),
            Origin::Place(bias) => p.offset(bias.into()),
            Origin::AlignedPlace => Addr(p.0 & !3),
            Origin::Page => p.page(),
            Origin::Named(_) => origin,
        }
    }

    /// Whether the value depends on where the place is.
    #[inline]
    pub fn is_pc_relative(&self) -> bool {
        matches!(self.origin, Origin::Place(_) | Origin::AlignedPlace | Origin::Page)
    }
}

impl fmt::Display for Formula {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let target = match self.target {
            Target::Nothing => return f.write_str("none"),
            Target::Symbol => "S + A",
            Target::Interworking if self.origin == Origin::Zero => "(S + A) | T",
            Target::Interworking => "((S + A) | T)",
            Target::Slot => "G + A",
        };
        match self.origin {
            Origin::Zero => f.write_str(target),
            Origin::Place(0) => write!(f, "{target} - P"),
            Origin::Place(bias) => write!(f, "{target} - (P + {bias})"),
            Origin::AlignedPlace => write!(f, "{target} - Pa"),
            Origin::Page => write!(f, "Page({target}) - Page(P)"),
            Origin::OwnPage => write!(f, "({target}) & 0xfff"),
            Origin::Named(origin) => write!(f, "{target} - {origin}"),
        }
    }
}
