//! Apple's calling convention: what is assumed of code that cannot be followed, as
//! `docs/soundness.md` lists it.

use super::{Reg, RegSet};

/// The registers that carry arguments and results.
pub const ARGUMENTS: RegSet = RegSet::span(0, 7);
/// The register that carries a result of one word.
pub const RESULT: Reg = Reg(0);
/// The register that carries the address of a returned structure.
pub const RESULT_ADDRESS: Reg = Reg(8);
/// `x8` carries the address of a returned structure, and the rest carry the last arguments of a
/// `preserve_none` function. None of those is ever a bare page.
pub const NEVER_PASS_A_PAGE: RegSet = RegSet::span(8, 15);
/// A `preserve_most` callee saves these too, so the unwinder can hand them to a landing pad.
pub const SOMETIMES_SAVED: RegSet = RegSet::span(9, 15);
/// A branch island or dyld's lazy binder may overwrite these during any call.
pub const LINKER_SCRATCH: RegSet = RegSet::span(16, 17);
/// The system may change this register at any time.
pub const PLATFORM: Reg = Reg(18);
/// Where compilers keep the values that outlive a call, starting from the lowest.
pub const CALLEE_SAVED_VARIABLES: RegSet = RegSet::span(19, 28);
pub const FIRST_SAVED_VARIABLE: Reg = Reg(19);
/// Not zero after a call to a Swift function that has thrown.
pub const SWIFT_ERROR: Reg = Reg(21);
pub const FRAME_POINTER: Reg = Reg(29);

pub const CALLEE_SAVED: RegSet = CALLEE_SAVED_VARIABLES.with(FRAME_POINTER);
/// What a callee may change, besides the link register.
pub const CALLER_SAVED: RegSet = RegSet::span(0, 18);
/// The registers that carry no arguments and need not be saved.
pub const TEMPORARIES: RegSet = NEVER_PASS_A_PAGE.union(LINKER_SCRATCH);
pub const LOST_IN_ANY_CALL: RegSet = LINKER_SCRATCH.with(Reg::LR);
/// What a function has to leave as it found it when it returns.
pub const KEPT_FOR_CALLER: RegSet = CALLEE_SAVED.with(PLATFORM).with(Reg::LR);
pub const READ_BY_UNKNOWN_CALLER: RegSet = ARGUMENTS.union(KEPT_FOR_CALLER);
pub const READ_BY_UNKNOWN_CALLEE: RegSet = READ_BY_UNKNOWN_CALLER.union(NEVER_PASS_A_PAGE);
/// `-ffixed-xN` can reserve these for a global register variable, which any function may read. Such a variable
/// never holds a bare page.
pub const RESERVABLE: RegSet = RegSet::span(1, 7).union(RegSet::span(9, 15)).union(RegSet::span(18, 28));

/// The stack probe takes its size in `x9`, and is called through `x16`.
pub const PROBE_NAME: &[u8] = b"___chkstk_darwin";
pub const PROBE_SIZE: Reg = Reg(9);
pub const PROBE_POINTER: Reg = Reg(16);

/// The imports after whose call nothing runs.
pub const NEVER_RETURN: [&[u8]; 6] =
    [b"_abort", b"_exit", b"___stack_chk_fail", b"___assert_rtn", b"___cxa_throw", b"__Unwind_Resume"];

/// The register that an import takes outside the convention: the stack probe's size, or the one
/// that a name such as `objc_retain_x9` gives.
pub fn extra_argument(import: &[u8]) -> Option<Reg> {
    if import == PROBE_NAME {
        return Some(PROBE_SIZE);
    }
    let (_, number) = str::from_utf8(import).ok()?.rsplit_once("_x")?;
    number.parse().ok().map(Reg)
}
