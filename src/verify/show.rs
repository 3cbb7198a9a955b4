//! Findings with symbols and disassembly, for people and for JSON.

use std::fmt;

use serde::Serialize;

use super::report::{Cause, Region, SliceReport, Word};
use crate::addr::Addr;
use crate::arm64::disassemble;
use crate::error::{Result, bail};
use crate::read::{Image, Names};
use crate::text::printable;

/// A region that is not proved. `Display` gives a heading and then one line for each word.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Problem {
    /// `assumed` or `wrong`.
    pub verdict: &'static str,
    /// The address of the region's first word, in the original.
    pub address: Addr,
    /// The symbol that covers the address, with the offset from it.
    pub symbol: Option<String>,
    /// Why it is not proved.
    pub cause: Cause,
    /// The cause, as a sentence.
    pub reason: String,
    /// The instructions that changed.
    pub words: Vec<Line>,
}

/// One changed word, disassembled.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Line {
    /// Where it is.
    pub address: Addr,
    /// The original instruction.
    pub before: String,
    /// What replaced it.
    pub after: String,
}

impl Problem {
    /// `None` if the region is proved. `image` is the original, and `names` are its names.
    pub(crate) fn new(region: &Region, image: &Image<'_>, names: &Names<'_>) -> Option<Self> {
        let verdict = region.verdict();
        let (reason, address) = (verdict.reason()?, region.addr());
        let place = |addr| match image.word_at(addr) {
            Some(word) => format!("`{}` at {}", disassemble(word, addr), names.describe(addr)),
            None => names.describe(addr),
        };
        let line = |word: &Word| Line {
            address: word.addr,
            before: disassemble(word.before, word.addr),
            after: disassemble(word.after, word.addr),
        };
        Some(Self {
            verdict: verdict.name(),
            address,
            symbol: names.covering(address).map(|_| names.describe(address)),
            cause: reason.cause,
            reason: reason.explain(place),
            words: region.words.iter().map(line).collect(),
        })
    }

    fn place(&self) -> String {
        self.symbol.clone().unwrap_or_else(|| self.address.to_string())
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}: {}: {}", self.verdict, printable(&self.place()), printable(&self.reason))?;
        self.words.iter().try_for_each(|line| writeln!(f, "  {}  {:<36} -> {}", line.address, line.before, line.after))
    }
}

impl SliceReport {
    /// The regions that are wrong and, if `strict`, those that are assumed. `image` is the original.
    pub fn problems(&self, image: &Image<'_>, strict: bool) -> Result<Vec<Problem>> {
        let mut failing = self.regions.iter().filter(|region| !region.verdict().passes(strict)).peekable();
        if failing.peek().is_none() {
            return Ok(Vec::new());
        }
        let names = Names::new(image)?;
        Ok(failing.filter_map(|region| Problem::new(region, image, &names)).collect())
    }

    /// Succeeds if the slice passes. Otherwise fails with [`ErrorKind::Verification`](crate::ErrorKind),
    /// naming the first few problems.
    pub fn require(&self, image: &Image<'_>, strict: bool) -> Result<()> {
        const SHOWN: usize = 3;
        if self.counts().passes(strict) {
            return Ok(());
        }
        let problems = self.problems(image, strict)?;
        let changes = problems.iter().map(|problem| format!("{}: {}", problem.place(), problem.reason));
        let first: Vec<_> = self.faults.iter().map(|fault| fault.message.clone()).chain(changes).take(SHOWN).collect();
        let more = match self.faults.len() + problems.len() - first.len() {
            0 => String::new(),
            count => format!("; and {count} more"),
        };
        bail!(Verification, "the result failed verification: {}{more}", first.join("; "))
    }
}
