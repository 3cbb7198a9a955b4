//! The code that the linker writes itself: stubs, the stub helper and thunks.
//!
//! A stub jumps through a pointer. With chained fixups that is a GOT slot, bound at launch. With
//! opcodes it is a lazy pointer, which starts out at an entry of the stub helper; the entry hands
//! dyld's binder the offset of its binding program, and the binder fills the pointer and goes on.

use super::layout::MachOLayout;
use super::link::Referee;
use super::sections::Synthetic;
use super::templates::{Sizes, THUNK, Template, templates};
use crate::addr::Addr;
use crate::error::Result;

/// The helper's entry for a lazily bound stub.
pub fn helper_entry(layout: &MachOLayout, referee: Referee) -> Addr {
    let sizes = Sizes::of(layout.link.settings.target.arch);
    layout.synthetic(Synthetic::StubHelper)
        + sizes.helper_header
        + layout.needs.lazy.index_of(referee) * sizes.helper_entry
}

/// Writes all the stubs, the stub helper and the thunks. `lazy_programs` has the offset of each lazy stub's
/// binding program.
pub fn write(layout: &MachOLayout, lazy_programs: &[u32], image: &mut [u8]) -> Result<()> {
    let (link, needs) = (layout.link, layout.needs);
    let [stub, header, entry] = templates(link.settings.target.arch);
    let mut put = |template: &Template, addr, arguments: &[Addr]| {
        template.write(&mut image[layout.offset_of(addr)..], addr, arguments)
    };
    for (index, &referee) in (0..).zip(&needs.stubs.entries) {
        let is_chained = link.settings.is_chained;
        let pointer =
            if is_chained { layout.got_slot(referee) } else { layout.synthetic(Synthetic::LazyPointers) + 8 * index };
        put(stub, layout.synthetic(Synthetic::Stubs) + index * stub.size(), &[pointer])?;
    }
    let helper = layout.synthetic(Synthetic::StubHelper);
    if let Some(binder) = link.stub_binder.filter(|_| needs.lazy.count() > 0) {
        put(header, helper, &[layout.synthetic(Synthetic::BinderCache), layout.got_slot(Referee::Global(binder))])?;
    }
    for (&referee, &program) in needs.lazy.entries.iter().zip(lazy_programs) {
        put(entry, helper_entry(layout, referee), &[helper, Addr(program.into())])?;
    }
    for thunk in &layout.thunks.all {
        let target = layout.destination(thunk.callee.referee, thunk.route).offset(thunk.callee.addend);
        put(&THUNK, thunk.addr, &[target])?;
    }
    Ok(())
}
