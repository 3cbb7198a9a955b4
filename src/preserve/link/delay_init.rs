//! The code through which Apple's current linker reaches a library whose initialisers are delayed.
//!
//! A call goes to a stub, and the `adrp` of a GOT load becomes a call to a helper. The stub or helper first
//! initialises the library if necessary, and then does what the plain reference would have done:
//!
//! ```text
//! bl   _f$delayInitStub          ...; adrp x16, _f@GOTPAGE; ldr x16, [x16, _f@GOTPAGEOFF]; br x16
//! bl   _v$loadHelper_x8          ...; adrp x8, _v@GOTPAGE; ret
//! ldr  x8, [x8, _v@GOTPAGEOFF]
//! ```
//!
//! In a function that has not saved `x30`, the `adrp` becomes a `b` to a helper of its own, which branches back.

use super::finished::{FinishedLink, Pointee};
use crate::addr::Addr;
use crate::arm64::{Flow, Insn, Reg};

/// A bound on the number of instructions in a stub or a load helper.
const MAX_LEN: u64 = 32;

impl<'a> FinishedLink<'a> {
    /// The address and flow of the last instruction of the stub or helper at `start`, if there is one.
    pub(super) fn delay_init_exit(&self, start: Addr) -> Option<(Addr, Flow)> {
        self.image.section_at(start).filter(|section| section.is_delay_init())?;
        let places = (0..MAX_LEN).map(|index| start + index * 4);
        places.map_while(|at| Some((at, Flow::of(self.image.word_at(at)?)))).find(|(_, flow)| !flow.falls_through())
    }

    /// The load helper that the image's instruction at `place` goes to. `None` unless the helper leaves the
    /// page of a slot for `pointee` in `rd`, and then comes back.
    pub(super) fn load_helper(&self, place: Addr, rd: Reg, pointee: Pointee<'a>) -> Option<Addr> {
        let (distance, way_back) = match Flow::of(self.image.word_at(place)?) {
            Flow::Call(distance) => (distance, None),
            Flow::Jump(distance) => (distance, Some(place + 4)),
            _ => return None,
        };
        let helper = place.offset(distance);
        let (exit, flow) = self.delay_init_exit(helper)?;
        let comes_back = flow == way_back.map_or(Flow::Return, |back| Flow::Jump(back - exit));
        let last = Insn::decode(self.image.word_at(exit.offset(-4))?, exit.offset(-4));
        let builds_page = self.slots_for(pointee).iter().any(|slot| last == Insn::Adrp { rd, page: slot.page() });
        (comes_back && builds_page).then_some(helper)
    }
}
