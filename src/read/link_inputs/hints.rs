//! `LC_LINKER_OPTIMIZATION_HINT`: the compiler's notes on which instructions build one address.

use goblin::mach::load_command::LC_LINKER_OPTIMIZATION_HINT;

use super::Object;
use crate::addr::Addr;
use crate::error::{Context, Result, error};

/// The sequences that a hint can name, numbered as in the file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
#[expect(clippy::enum_variant_names, reason = "they are the names of the `.loh` directive")]
pub enum HintKind {
    AdrpAdrp = 1,
    AdrpLdr,
    AdrpAddLdr,
    AdrpLdrGotLdr,
    AdrpAddStr,
    AdrpLdrGotStr,
    AdrpAdd,
    AdrpLdrGot,
}

impl HintKind {
    pub const ALL: [Self; 8] = {
        use HintKind::*;
        [AdrpAdrp, AdrpLdr, AdrpAddLdr, AdrpLdrGotLdr, AdrpAddStr, AdrpLdrGotStr, AdrpAdd, AdrpLdrGot]
    };

    /// `None` for a kind that we do not know.
    pub fn from_number(number: u64) -> Option<Self> {
        Self::ALL.get(number.wrapping_sub(1) as usize).copied()
    }

    /// How many instructions it names.
    pub fn arity(self) -> usize {
        match self {
            Self::AdrpAdrp | Self::AdrpLdr | Self::AdrpAdd | Self::AdrpLdrGot => 2,
            Self::AdrpAddLdr | Self::AdrpLdrGotLdr | Self::AdrpAddStr | Self::AdrpLdrGotStr => 3,
        }
    }
}

/// A claim that some instructions form a sequence. It may be false.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Hint {
    /// In the sequence's order, which need not ascend. A hint of two repeats its last place.
    pub places: [Addr; 3],
    pub kind: HintKind,
}

impl Hint {
    /// The two or three places.
    pub fn places(&self) -> &[Addr] {
        &self.places[..self.kind.arity()]
    }
}

impl<'a> Object<'a> {
    /// The hints, in the object's own addresses. One of an unknown kind, or with the wrong number
    /// of places, is skipped. The iterator ends after an error.
    pub fn hints(&self) -> Result<impl Iterator<Item = Result<Hint>> + use<'a>> {
        let mut rest = self.image.linkedit_data(LC_LINKER_OPTIMIZATION_HINT)?;
        Ok(std::iter::from_fn(move || {
            next_hint(&mut rest).inspect_err(|_| rest = &[]).context(|| "LC_LINKER_OPTIMIZATION_HINT").transpose()
        }))
    }
}

#[inline]
fn next_hint(rest: &mut &[u8]) -> Result<Option<Hint>> {
    // Zeros pad the table to a multiple of eight bytes.
    while rest.first().is_some_and(|&byte| byte != 0) {
        let (kind, count) = (HintKind::from_number(uleb128(rest)?), uleb128(rest)?);
        let mut places = [Addr(0); 3];
        for index in 0..count {
            places[index.min(2) as usize] = Addr(uleb128(rest)?);
        }
        if let Some(kind) = kind.filter(|kind| kind.arity() as u64 == count) {
            places[2] = places[kind.arity() - 1];
            return Ok(Some(Hint { kind, places }));
        }
    }
    Ok(None)
}

/// Takes one unsigned LEB128 number from the front of `rest`.
#[inline]
pub(crate) fn uleb128(rest: &mut &[u8]) -> Result<u64> {
    let mut value = 0;
    for (index, &byte) in rest.iter().take(10).enumerate() {
        value |= u64::from(byte & 0x7f) << (7 * index);
        if byte < 0x80 {
            *rest = &rest[index + 1..];
            return Ok(value);
        }
    }
    Err(error!(Malformed, "a number is truncated or too long"))
}
