//! `LC_DYLD_INFO`: the rebase, bind, weak bind and lazy bind opcode streams.

use object::LittleEndian as LE;
use object::macho::{self, DyldInfoCommand};

use super::{Bind, BindKind, Fixup, Import, Rebase, as_struct};
use crate::addr::Addr;
use crate::error::{Result, bail};
use crate::read::limits::Allowance;
use crate::read::{Command, Image};

pub(super) fn read<'a>(image: &Image<'a>, command: Command<'a>, visit: &mut impl FnMut(Fixup<'a>)) -> Result<()> {
    let info: &DyldInfoCommand<LE> = as_struct(command)?;
    let mut slots = Slots::new(image);
    for rebase in info.rebases(LE, image.data, 8)? {
        let rebase = rebase?;
        if rebase.kind != macho::REBASE_TYPE_POINTER {
            bail!(Refused, "rebase type {} is not a pointer", rebase.kind.0);
        }
        let (place, pointer) = slots.read(rebase.segment_index, rebase.segment_offset)?;
        visit(Fixup::Rebase(Rebase::new(place, pointer)));
    }
    let mut names = Allowance::of_name_bytes(image.data);
    for (kind, stream) in [
        (BindKind::Eager, info.binds(LE, image.data, 8)?),
        (BindKind::Lazy, info.lazy_binds(LE, image.data, 8)?),
        (BindKind::Weak, info.weak_binds(LE, image.data, 8)?),
    ] {
        let mut slots = Slots::new(image);
        for bind in stream {
            let bind = bind?;
            if bind.kind != macho::BIND_TYPE_POINTER {
                bail!(Refused, "bind type {} is not a pointer", bind.kind.0);
            }
            let (place, _) = slots.read(bind.segment_index, bind.segment_offset)?;
            names.spend(bind.symbol.len())?;
            let weak_import = bind.flags.contains(macho::BIND_SYMBOL_FLAGS_WEAK_IMPORT);
            let import = Import { library: bind.dylib.0, name: bind.symbol, weak_import };
            visit(Fixup::Bind(Bind { place, import, addend: bind.addend, kind }));
        }
    }
    Ok(())
}

/// The slots that one stream names.
struct Slots<'i, 'a> {
    image: &'i Image<'a>,
    pointers: Allowance,
}

impl<'i, 'a> Slots<'i, 'a> {
    fn new(image: &'i Image<'a>) -> Self {
        Self { image, pointers: Allowance::of_pointers(image.data) }
    }

    #[inline]
    fn read(&mut self, segment: u8, offset: u64) -> Result<(Addr, u64)> {
        let slot = self.image.segments.get(usize::from(segment)).and_then(|segment| {
            Some((segment.addr + offset, u64::from_le_bytes(*segment.data.get(offset as usize..)?.first_chunk()?)))
        });
        let Some(slot) = slot else { bail!(Malformed, "offset {offset:#x} lies outside segment {segment}") };
        self.pointers.spend(1)?;
        Ok(slot)
    }
}
