//! One row of the table, and what can be done with any row.

use std::fmt::Display;

use super::{Field, Formula, Misfit, Operands, Origin, Target};
use crate::error::{Error, error};

/// What a linker must provide so that the place can reach its referent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Via {
    /// Nothing: the place holds the referent's address, or a distance to it.
    Direct,
    /// A branch, which may go through a stub, thunk or veneer.
    Branch,
    /// A GOT slot with the referent's address.
    Got,
    /// A slot that locates a thread-local variable.
    ThreadLocal,
}

/// A kind of relocation: a value formula plus a field encoding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kind {
    /// The ABI's name. Rows that differ only in width, scale or relaxation share one.
    pub name: &'static str,
    pub formula: Formula,
    pub field: Field,
    pub via: Via,
    addend: Addend,
    relaxation: Option<(&'static Kind, Option<&'static Rewrite>)>,
}

/// How the field in an object file holds the addend `A`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Addend {
    /// The field does not hold the addend.
    Elsewhere,
    /// The field holds the addend less `bias`, as a signed value.
    Signed { bias: i8 },
    /// `movt`: the field will take a value's high half, but holds a signed 16-bit addend.
    Unshifted,
    /// `cbz`: the field cannot be negative, so its highest values stand for -4 and -2.
    Forward,
}

/// A change of opcode that turns a load from a slot into the address of the referent itself.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Rewrite {
    /// Where the opcode is: a field in a word that starts `back` bytes before the place.
    pub opcode: Field,
    pub back: usize,
    pub from: i64,
    pub to: i64,
    pub expected: &'static str,
}

impl Kind {
    pub(super) const fn new(name: &'static str, target: Target, origin: Origin, field: Field) -> Self {
        let via = if matches!(target, Target::Slot) { Via::Got } else { Via::Direct };
        Self { name, formula: Formula { target, origin }, field, via, addend: Addend::Elsewhere, relaxation: None }
    }

    pub(super) const fn via(self, via: Via) -> Self {
        Self { via, ..self }
    }

    /// Marks that objects keep this kind's addend, less `bias`, in the field.
    pub(super) const fn implicit(self, bias: i8) -> Self {
        self.with_addend(Addend::Signed { bias })
    }

    pub(super) const fn with_addend(self, addend: Addend) -> Self {
        Self { addend, ..self }
    }

    pub(super) const fn relaxes_to(self, relaxed: &'static Self, rewrite: Option<&'static Rewrite>) -> Self {
        Self { relaxation: Some((relaxed, rewrite)), ..self }
    }

    /// The addend that an object keeps in the field at `offset`, or 0 if this kind keeps none there.
    #[inline]
    pub fn addend(&self, bytes: &[u8], offset: usize) -> Result<i64, Misfit> {
        let word = self.field.load(bytes, offset)?;
        let signed = || self.field.extend(self.field.decode(word));
        Ok(match self.addend {
            Addend::Elsewhere => 0,
            Addend::Signed { bias } => signed().wrapping_add(bias.into()),
            Addend::Unshifted => signed() >> 16,
            Addend::Forward => ((self.field.decode(word) + 4) & 0x7f) - 4,
        })
    }

    /// Works out the value, writes it to the field at `offset` and returns it.
    #[inline(always)]
    pub fn apply(&self, bytes: &mut [u8], offset: usize, operands: &Operands) -> Result<i64, Misfit> {
        let value = self.formula.evaluate(operands);
        self.field.write(bytes, offset, value)?;
        Ok(value)
    }

    /// The row that applies once a linker has bypassed the slot, for kinds that allow it.
    #[inline]
    pub fn relaxed(&self) -> Option<&'static Self> {
        Some(self.relaxation?.0)
    }

    /// Turns the load at `offset` into its relaxed form, and returns the row to apply there.
    #[inline]
    pub fn relax(&self, bytes: &mut [u8], offset: usize) -> Result<&'static Self, Misfit> {
        let (relaxed, rewrite) = self.relaxation.ok_or(Misfit::Instruction { expected: "a load from a slot" })?;
        if let Some(rewrite) = rewrite {
            let offset = offset.wrapping_sub(rewrite.back);
            if rewrite.opcode.read(bytes, offset) != Ok(rewrite.from) {
                return Err(Misfit::Instruction { expected: rewrite.expected });
            }
            rewrite.opcode.write(bytes, offset, rewrite.to)?;
        }
        Ok(relaxed)
    }

    /// The error for a misfit: it gives the place, kind, symbol, value and legal range.
    #[cold]
    pub fn error(&self, place: impl Display, symbol: impl Display, misfit: Misfit) -> Error {
        let what = format!("{place}: {} to {symbol}: {misfit}", self.name);
        match misfit {
            Misfit::OutOfRange { .. } => error!(Refused, "{what}"),
            Misfit::Misaligned { .. } => {
                let legal = self.field.range();
                error!(Refused, "{what} in the range [{}, {}]", legal.start(), legal.end())
            }
            Misfit::Outside | Misfit::Instruction { .. } => error!(Malformed, "{what}"),
        }
    }
}
