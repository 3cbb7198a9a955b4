//! The export trie: what other images can look up by name.

use std::borrow::Cow;

use goblin::mach::load_command::LC_DYLD_EXPORTS_TRIE;
use object::LittleEndian as LE;
use object::macho::{DyldInfoCommand, LinkeditDataCommand};
use object::read::macho::ExportData;

use super::as_struct;
use crate::addr::Addr;
use crate::error::{Context, Result, bail};
use crate::read::Image;
use crate::read::limits::Allowance;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Export<'a> {
    pub name: Cow<'a, [u8]>,
    /// `EXPORT_SYMBOL_FLAGS_*`, which must agree with `target`.
    pub flags: u64,
    pub target: ExportTarget<'a>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExportTarget<'a> {
    /// Code, data or a thread-local's descriptor.
    Address(Addr),
    /// A number that does not slide.
    Absolute(u64),
    /// Another library's symbol. `name` is empty if the symbol has the same name there.
    Reexport { library: u64, name: &'a [u8] },
    /// A function that `resolver` chooses at run time.
    Resolver { stub: Addr, resolver: Addr },
}

impl Export<'_> {
    pub const THREAD_LOCAL: u64 = 0x01;
    pub const ABSOLUTE: u64 = 0x02;
    pub const WEAK_DEFINITION: u64 = 0x04;
    const KIND_MASK: u64 = 0x03;
    const FUNCTION_VARIANT: u64 = 0x20;

    /// The addresses in the image that the export gives out.
    pub fn addresses(&self) -> impl Iterator<Item = Addr> + use<> {
        let addresses = match self.target {
            ExportTarget::Address(addr) => [Some(addr), None],
            ExportTarget::Resolver { stub, resolver } => [Some(stub), Some(resolver)],
            ExportTarget::Absolute(_) | ExportTarget::Reexport { .. } => [None, None],
        };
        addresses.into_iter().flatten()
    }
}

/// Every export, in the trie's order.
pub fn exports<'a>(image: &Image<'a>) -> Result<Vec<Export<'a>>> {
    let mut all = Vec::new();
    for_each_export(image, |export| all.push(export))?;
    Ok(all)
}

/// Visits every export without storing any.
pub fn for_each_export<'a>(image: &Image<'a>, visit: impl FnMut(Export<'a>)) -> Result<()> {
    walk(image, visit).context(|| "the export trie")
}

fn walk<'a>(image: &Image<'a>, mut visit: impl FnMut(Export<'a>)) -> Result<()> {
    let trie = if let Some(command) = image.command(LC_DYLD_EXPORTS_TRIE) {
        as_struct::<LinkeditDataCommand<LE>>(command)?.exports_trie(LE, image.data)?
    } else if let Some(command) = image.dyld_info() {
        as_struct::<DyldInfoCommand<LE>>(command)?.exports_trie(LE, image.data)?
    } else {
        return Ok(());
    };
    let base = image.base();
    let mut names = Allowance::of_name_bytes(image.data);
    for symbol in trie {
        let symbol = symbol?;
        let flags = symbol.flags().0;
        names.spend(symbol.name().len())?;
        if flags & Export::FUNCTION_VARIANT != 0 {
            bail!(Refused, "{} has function variants", symbol.name().escape_ascii());
        }
        let target = match *symbol.data() {
            ExportData::Regular { address } if flags & Export::KIND_MASK == Export::ABSOLUTE => {
                ExportTarget::Absolute(address)
            }
            ExportData::Regular { address } => ExportTarget::Address(base + address),
            ExportData::Reexport { dylib_ordinal, import_name } => {
                ExportTarget::Reexport { library: dylib_ordinal, name: import_name }
            }
            ExportData::StubAndResolver { stub_address, resolver_address } => {
                ExportTarget::Resolver { stub: base + stub_address, resolver: base + resolver_address }
            }
        };
        visit(Export { name: symbol.into_name().into(), flags, target });
    }
    Ok(())
}
