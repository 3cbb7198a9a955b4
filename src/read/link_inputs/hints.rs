//! `LC_LINKER_OPTIMIZATION_HINT`: the compiler's notes on which instructions build one address.

use std::ops::Range;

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

    /// How many instructions a hint of this kind names.
    pub fn arity(self) -> usize {
        match self {
            Self::AdrpAdrp | Self::AdrpLdr | Self::AdrpAdd | Self::AdrpLdrGot => 2,
            Self::AdrpAddLdr | Self::AdrpLdrGotLdr | Self::AdrpAddStr | Self::AdrpLdrGotStr => 3,
        }
    }
}

/// A claim that some instructions form a sequence. It may be false.
///
/// A large program has hundreds of thousands of hints, so they are packed into 16 bytes. They sort by address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Hint {
    first: Addr,
    /// For the second and third places: the distance from the first in words, shifted above three bits that
    /// hold the kind.
    others: [i32; 2],
}

impl Hint {
    /// `None` unless the places are whole words apart and within 1 GiB. For a hint of two places, repeat
    /// the second.
    #[inline]
    pub fn new(kind: HintKind, [first, second, third]: [Addr; 3]) -> Option<Self> {
        let pack = |place: Addr| {
            let distance = i32::try_from(place - first).ok().filter(|distance| distance % 4 == 0)?;
            Some(distance.checked_mul(2)? | (kind as i32 - 1))
        };
        Some(Self { first, others: [pack(second)?, pack(third)?] })
    }

    #[inline]
    pub fn kind(&self) -> HintKind {
        HintKind::ALL[self.others[0] as usize & 7]
    }

    #[inline]
    pub fn first(&self) -> Addr {
        self.first
    }

    /// The two or three places, in the sequence's order, which need not ascend.
    #[inline]
    pub fn places(&self) -> impl Iterator<Item = Addr> + use<> {
        self.padded_places().into_iter().take(self.kind().arity())
    }

    #[inline]
    fn padded_places(&self) -> [Addr; 3] {
        let [second, third] = self.others.map(|packed| self.first.offset(i64::from(packed >> 3) * 4));
        [self.first, second, third]
    }

    /// Whether all the hint's instructions lie in `range`.
    #[inline]
    pub fn is_inside(&self, range: &Range<Addr>) -> bool {
        self.padded_places().iter().all(|&place| range.contains(&place) && range.end - place >= 4)
    }

    /// The same hint, for code that has moved by `slide` bytes.
    #[inline]
    pub fn moved(self, slide: i64) -> Self {
        Self { first: self.first.offset(slide), ..self }
    }
}

impl<'a> Object<'a> {
    /// The hints, in the object's own addresses. A hint of an unknown kind, or with impossible places, is skipped. The
    /// iterator ends after an error.
    pub fn hints(&self) -> Result<impl Iterator<Item = Result<Hint>> + use<'a>> {
        let mut rest = self.image.linkedit_data(LC_LINKER_OPTIMIZATION_HINT)?;
        Ok(std::iter::from_fn(
            #[inline(always)]
            move || match next_hint(&mut rest) {
                Ok(hint) => hint.map(Ok),
                Err(error) => {
                    rest = &[];
                    Some(Err(error).context(|| "LC_LINKER_OPTIMIZATION_HINT"))
                }
            },
        ))
    }
}

#[inline(always)]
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
            if let Some(hint) = Hint::new(kind, places) {
                return Ok(Some(hint));
            }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hint_gives_back_its_kind_and_places() {
        let first = Addr(1 << 32);
        for kind in HintKind::ALL {
            for distance in [-(1 << 30), -4, 0, 8, (1 << 30) - 4] {
                let places = [first, first.offset(distance), first + 12];
                let hint = Hint::new(kind, places).unwrap();
                assert_eq!((hint.kind(), &hint.places().collect::<Vec<_>>()[..]), (kind, &places[..kind.arity()]));
            }
            for distance in [2, 1 << 30, 1 << 32] {
                assert_eq!(Hint::new(kind, [first, first + 4, first + distance]), None);
            }
        }
    }
}
