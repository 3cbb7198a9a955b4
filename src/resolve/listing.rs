//! The listing of resolved relocations, shared by all formats.
//!
//! A link has millions of relocations, so none is stored. A format hands over a function that
//! resolves one part of its input; parts are rendered in parallel, a few at a time, in order.

use std::io::{self, Write};

use rayon::prelude::*;

use super::render::{Rows, Style};
use crate::addr::Addr;
use crate::error::Result;
use crate::reloc::{Kind, Operands};
use crate::text::JSON_VERSION;

/// One resolved relocation.
#[derive(Clone, Copy, Debug)]
pub struct Entry<'a> {
    /// The object, as `a.o` or `lib.a(a.o)`.
    pub file: &'a str,
    /// The section of the object that holds the place.
    pub section: &'a [u8],
    /// The place, from the start of that section.
    pub offset: u64,
    /// The row that was applied, after any relaxation.
    pub(crate) kind: &'static Kind,
    /// The symbol or section referred to.
    pub referent: &'a [u8],
    /// The symbol that a subtractor takes away.
    pub minus: Option<&'a [u8]>,
    /// What stands between the place and the referent: a stub, thunk, veneer or dynamic fixup.
    pub through: Option<&'static str>,
    /// What the kind's formula was evaluated with; `p` is the place and `a` the addend.
    pub(crate) operands: Operands,
    /// The bytes of the field in the object.
    pub before: &'a [u8],
    /// The same bytes once resolved.
    pub after: &'a [u8],
}

impl Entry<'_> {
    /// The relocation's name, after any relaxation.
    pub fn kind(&self) -> &'static str {
        self.kind.name
    }

    /// The address of the field.
    pub fn place(&self) -> Addr {
        self.operands.p
    }

    /// What the formula gives.
    pub fn value(&self) -> i64 {
        self.kind.formula.evaluate(&self.operands)
    }
}

/// Resolves the part with the given index, and passes each of its relocations to the callback.
pub(crate) type Resolver<'a> = dyn Fn(usize, &mut dyn FnMut(&Entry)) -> Result<()> + Sync + 'a;

/// Every relocation of some inputs, known to resolve without error.
pub struct Listing<'a> {
    parts: usize,
    resolve: &'a Resolver<'a>,
    count: u64,
}

impl<'a> Listing<'a> {
    /// Runs `resolve` once over all `parts` (objects, or sections), so that a failure is reported before anything is
    /// printed. `resolve` must give the same entries each time.
    pub(crate) fn new(parts: usize, resolve: &'a Resolver<'a>) -> Result<Self> {
        let count_part = |part| {
            let mut count = 0;
            resolve(part, &mut |_| count += 1).map(|()| count)
        };
        let counts: Vec<Result<u64>> = (0..parts).into_par_iter().map(count_part).collect();
        Ok(Self { parts, resolve, count: counts.into_iter().sum::<Result<_>>()? })
    }

    /// How many relocations there are.
    pub fn count(&self) -> u64 {
        self.count
    }

    /// Passes each relocation to `visit`, in order.
    pub fn for_each(&self, mut visit: impl FnMut(&Entry)) -> Result<()> {
        (0..self.parts).try_for_each(|part| (self.resolve)(part, &mut visit))
    }

    /// Writes a line for each relocation, under a heading for each section.
    pub fn write_text(&self, out: &mut dyn Write) -> io::Result<()> {
        writeln!(out, "place, kind, referent and addend: formula = value, bytes before -> after")?;
        self.write_rows(out, Style::Text)?;
        writeln!(out, "\n{} relocations resolved", self.count)
    }

    /// Writes one JSON document, with a line for each relocation.
    pub fn write_json(&self, out: &mut dyn Write) -> io::Result<()> {
        write!(out, "{{\"version\":{JSON_VERSION},\"count\":{},\"relocations\":[", self.count)?;
        self.write_rows(out, Style::Json)?;
        writeln!(out, "\n]}}")
    }

    fn write_rows(&self, out: &mut dyn Write, style: Style) -> io::Result<()> {
        let mut batch: Vec<_> = (0..8 * rayon::current_num_threads()).map(|_| Rows::new(style)).collect();
        // Every JSON row starts with a comma, which must be dropped from the first.
        let mut skip = usize::from(style == Style::Json);
        for first in (0..self.parts).step_by(batch.len()) {
            let render = |(rows, part): (&mut Rows, usize)| (self.resolve)(part, &mut |entry| rows.push(entry));
            batch.par_iter_mut().zip(first..self.parts).try_for_each(render).map_err(io::Error::other)?;
            for rows in batch.iter_mut().filter(|rows| !rows.text().is_empty()) {
                out.write_all(&rows.text()[std::mem::take(&mut skip)..])?;
                rows.clear();
            }
        }
        Ok(())
    }
}
