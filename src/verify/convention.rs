//! What is assumed of code that cannot be followed, as `docs/soundness.md` lists it.

use crate::arm64::{Reg, RegSet};

/// These take the address of a returned structure, and the last arguments of a `preserve_none`
/// function. Neither is ever a bare page.
pub const NEVER_PASS_A_PAGE: RegSet = RegSet::span(8, 15);
/// The stack probe takes its size in `x9`, and is called through `x16`.
pub const PROBE_NAME: &[u8] = b"___chkstk_darwin";
pub const PROBE_SIZE: Reg = Reg(9);
pub const PROBE_POINTER: Reg = Reg(16);
/// The system may change it at any time.
pub const PLATFORM: Reg = Reg(18);
/// The imports after whose call nothing runs.
pub const NEVER_RETURN: [&[u8]; 6] =
    [b"_abort", b"_exit", b"___stack_chk_fail", b"___assert_rtn", b"___cxa_throw", b"__Unwind_Resume"];

pub const CALLEE_SAVED: RegSet = RegSet::span(19, 29);
pub const ARGUMENTS: RegSet = RegSet::span(0, 7);
/// A `preserve_most` callee saves these too, so the unwinder can hand them to a landing pad.
pub const SOMETIMES_SAVED: RegSet = RegSet::span(9, 15);
/// A branch island may overwrite the first two, and the call itself the last.
pub const LOST_IN_ANY_CALL: RegSet = RegSet::span(16, 17).union(RegSet::of(Reg::LR));
pub const READ_BY_UNKNOWN_CALLEE: RegSet = RegSet::span(0, 15).union(RegSet::span(18, 30));
pub const READ_BY_UNKNOWN_CALLER: RegSet = RegSet::span(0, 7).union(RegSet::span(18, 30));

/// The register that an import takes outside the convention: the stack probe's size, or the one
/// that a name such as `objc_retain_x9` gives.
pub fn extra_argument(import: &[u8]) -> Option<Reg> {
    if import == PROBE_NAME {
        return Some(PROBE_SIZE);
    }
    let (_, number) = str::from_utf8(import).ok()?.rsplit_once("_x")?;
    number.parse().ok().map(Reg)
}
