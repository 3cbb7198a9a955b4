//! Phase 5: the plan's edits, laid over the image's bytes.

use crate::patched::Patched;
use crate::plan::Edit;
use crate::read::{Code, Image};

pub fn apply<'a>(image: &Image<'a>, code: &Code<'_>, edits: &[Edit]) -> Patched<'a> {
    let mut result = Patched::new(image.data);
    for edit in edits {
        let pos = code.pos_of(edit.addr).expect("the plan edits only code");
        result.put(pos * 4, &edit.after.to_le_bytes());
    }
    result
}
