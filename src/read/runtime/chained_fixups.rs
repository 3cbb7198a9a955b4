//! `LC_DYLD_CHAINED_FIXUPS`: each pointer holds its own target and the distance to the next.

use goblin::mach::load_command::LC_DYLD_CHAINED_FIXUPS;
use object::LittleEndian as LE;
use object::macho::{BIND_SPECIAL_DYLIB_WEAK_LOOKUP, DYLD_CHAINED_PTR_64, DYLD_CHAINED_PTR_64_OFFSET};
use object::read::macho::{DyldChainedFixups, DyldChainedImport, Fixup as ChainedPointer};

use super::{Bind, BindKind, Fixup, Import, Rebase};
use crate::addr::Addr;
use crate::error::{Result, bail};
use crate::read::Image;
use crate::read::limits::Allowance;

pub(super) fn read<'a>(image: &Image<'a>, visit: &mut impl FnMut(Fixup<'a>)) -> Result<()> {
    let data = image.linkedit_data(LC_DYLD_CHAINED_FIXUPS)?;
    if data.is_empty() {
        return Ok(());
    }
    let table = DyldChainedFixups::parse(LE, data)?;
    let (mut pointers, mut names) = (Allowance::of_pointers(image.data), Allowance::of_name_bytes(image.data));
    let mut imports = Vec::new();
    for import in table.imports(LE)? {
        let import = import?;
        names.spend(import.name.len())?;
        imports.push(import);
    }
    let base = image.base();
    for starts in table.segments(LE)? {
        let starts = starts?;
        let Some(segment) = image.segments.get(starts.index() as usize) else {
            bail!(Malformed, "segment {} does not exist", starts.index());
        };
        let origin = match starts.header().pointer_format.get(LE) {
            DYLD_CHAINED_PTR_64 => 0,
            DYLD_CHAINED_PTR_64_OFFSET => base.0,
            format => bail!(Refused, "pointer format {} is not supported", format.0),
        };
        for pointer in starts.fixups(LE, 0, segment.data) {
            let (offset, pointer) = pointer?;
            let place = segment.addr + offset;
            pointers.spend(1)?;
            visit(match pointer {
                ChainedPointer::Rebase(rebase) => {
                    Fixup::Rebase(Rebase::new(place, rebase.target_offset.wrapping_add(origin)))
                }
                ChainedPointer::Bind(pointer) => match imports.get(pointer.ordinal as usize) {
                    Some(import) => {
                        names.spend(import.name.len())?;
                        Fixup::Bind(bind(place, import, pointer.addend))
                    }
                    None => bail!(Malformed, "the pointer at {place} names import {}, past the last", pointer.ordinal),
                },
                _ => bail!(Refused, "the pointer at {place} is of a kind that only kernels use"),
            });
        }
    }
    Ok(())
}

fn bind<'a>(place: Addr, import: &DyldChainedImport<'a>, addend: i32) -> Bind<'a> {
    Bind {
        place,
        import: Import { library: import.dylib.0, name: import.name, weak_import: import.weak_import },
        addend: import.addend.wrapping_add(addend.into()),
        kind: if import.dylib == BIND_SPECIAL_DYLIB_WEAK_LOOKUP { BindKind::Weak } else { BindKind::Eager },
    }
}
