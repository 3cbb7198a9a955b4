//! Reads the new code as the original would have it, with each outlined body in place of the branch to it.

use std::ops::Range;

use crate::addr::Addr;
use crate::arm64::{Flow, Insn, RET, is_padding, with_link, without_stashed_link};
use crate::error::Result;
use crate::read::{Code, Image};
use crate::verify::shrunk::stream::Linkage;

/// Chains of jumps between bodies or thunks are short. This limit only ends a chain that loops.
const MAX_JUMPS: usize = 8;

pub struct NewCode<'a> {
    code: Code<'a>,
    pub text: Range<Addr>,
    /// The part of `__text` in which the outlined bodies may lie. It narrows as the functions around them are found.
    pub room_for_bodies: Range<Addr>,
}

/// A new instruction, as the original would have it.
#[derive(Clone, Copy)]
pub struct NewWord {
    pub word: u32,
    pub pc: Addr,
    /// The word's place in the new function: its own address, or that of the branch to its outlined body.
    pub place: Addr,
}

impl NewWord {
    pub fn insn(self) -> Insn {
        Insn::decode(self.word, self.pc)
    }

    pub fn is_outlined(self) -> bool {
        self.pc != self.place
    }
}

/// The next instruction to read in a new function.
#[derive(Clone, Copy)]
pub struct Cursor {
    pub pc: Addr,
    /// As [`NewWord::place`].
    pub place: Addr,
    /// How the body that is being read was entered. `None` while the function itself is read.
    link: Option<Linkage>,
}

impl Cursor {
    pub fn at(place: Addr) -> Self {
        Self { pc: place, place, link: None }
    }

    pub fn is_in_body(self) -> bool {
        self.link.is_some()
    }
}

impl<'a> NewCode<'a> {
    pub fn new(image: &Image<'a>, room_for_bodies: Range<Addr>) -> Result<Self> {
        Ok(Self { code: Code::with_stubs(image)?, text: image.sections[0].range(), room_for_bodies })
    }

    pub fn word(&self, at: Addr) -> Option<u32> {
        self.code.pos_of(at).map(|pos| self.code.word(pos))
    }

    /// The range from the function start at or before an address to the next start.
    pub fn function_around(&self, at: Addr) -> Option<Range<Addr>> {
        Some(self.code.addresses(self.code.function_around(self.code.pos_of(at)?)))
    }

    pub fn is_start(&self, at: Addr) -> bool {
        self.code.pos_of(at).is_some_and(|pos| self.code.is_bound(pos))
    }

    /// Whether only padding lies between an address and the next function start.
    pub fn ends_function(&self, end: Addr) -> bool {
        let rest = |last| last + 1..self.code.function_around(last).end;
        self.code.pos_of(end.offset(-4)).is_some_and(|last| rest(last).all(|pos| is_padding(self.code.word(pos))))
    }

    /// The target of the function at `start`, if that function is a single `b` to a function start. Such a function is
    /// a thunk, unless all of it was outlined or the original had nothing but the `b`.
    pub fn thunk_target(&self, start: Addr) -> Option<Addr> {
        let Flow::Jump(distance) = Flow::of(self.word(start)?) else { return None };
        Some(start.offset(distance)).filter(|&target| self.is_start(target) && self.ends_function(start + 4))
    }

    /// Whether two functions may stand for one old function.
    ///
    /// Equal functions of one instruction may keep their own addresses, though their callers are folded.
    pub fn are_interchangeable(&self, one: Addr, other: Addr) -> bool {
        let past_thunks =
            |start| std::iter::successors(Some(start), |&at| self.thunk_target(at)).take(MAX_JUMPS).last();
        let sole_flow = |start: Addr| {
            let word = self.word(start).filter(|_| self.text.contains(&start) && self.ends_function(start + 4))?;
            Some(std::mem::discriminant(&Flow::of(word)))
        };
        let are_alike = |(one, other)| one == other || sole_flow(one).is_some() && sole_flow(one) == sole_flow(other);
        one == other || past_thunks(one).zip(past_thunks(other)).is_some_and(are_alike)
    }

    /// Reads one instruction, and gives the cursor after it. `is_body` decides whether the target of a `b` or `bl` is
    /// an outlined body, and is asked only about targets in `room_for_bodies`.
    pub fn read(&self, mut cursor: Cursor, is_body: impl Fn(Addr) -> bool) -> Option<(NewWord, Cursor)> {
        let (place, is_body) = (cursor.place, |target| self.room_for_bodies.contains(&target) && is_body(target));
        let link = match cursor.link {
            Some(link) => link,
            None => {
                let pos = self.code.pos_of(place)?;
                let site = Linkage::at(self.code.words(pos..self.code.end().min(pos + 3)), place);
                let Some((link, body)) = site.filter(|&(_, body)| is_body(body)) else {
                    return Some((NewWord { word: self.code.word(pos), pc: place, place }, Cursor::at(place + 4)));
                };
                cursor.pc = body;
                link
            }
        };
        let mut pc = cursor.pc;
        for _ in 0..MAX_JUMPS {
            match Flow::of(self.word(pc)?) {
                Flow::Jump(distance) if is_body(pc.offset(distance)) => pc = pc.offset(distance),
                _ => break,
            }
        }
        let (word, after_site) = (self.word(pc)?, Cursor::at(place + 4 * link.len() as u64));
        let (word, next) = match (Flow::of(word), link) {
            (Flow::Next | Flow::Branch(_), _) => {
                let returns = link != Linkage::Jump && self.word(pc + 4) == Some(RET);
                let word = without_stashed_link(word).filter(|_| link == Linkage::Stashed).unwrap_or(word);
                (word, if returns { after_site } else { Cursor { pc: pc + 4, place, link: Some(link) } })
            }
            (Flow::Jump(_) | Flow::JumpTo(_) | Flow::Return, Linkage::Jump) => (word, after_site),
            (Flow::Jump(_) | Flow::JumpTo(_), Linkage::Call | Linkage::Stashed) => (with_link(word), after_site),
            _ => return None,
        };
        Some((NewWord { word, pc, place }, next))
    }
}
