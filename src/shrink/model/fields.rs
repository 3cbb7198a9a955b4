//! Everything outside the instructions that holds an address.

use std::ops::Range;

use foldhash::HashMap;

use crate::addr::Addr;
use crate::error::{Result, bail};
use crate::preserve::Preserved;
use crate::read::runtime::{self, Bind, EntryPoint, Export, Fixups};
use crate::read::{Code, DataInCode, Image, UnmarkedData, data_in_code, function_starts};

/// A field that holds `referent + addend - subtrahend`.
#[derive(Clone, Copy, Debug)]
pub struct Difference {
    pub place: Addr,
    pub size: usize,
    pub referent: Addr,
    pub addend: i64,
    pub subtrahend: Addr,
}

pub struct Fields<'a> {
    pub fixups: Fixups<'a>,
    pub differences: Vec<Difference>,
    pub function_starts: Vec<Addr>,
    pub data_in_code: Vec<DataInCode>,
    /// Empty if the objects are at hand, as their relocations tell instructions from data.
    pub unmarked_data: UnmarkedData,
    /// The landing pads, ascending.
    pub pads: Vec<Addr>,
    pub exports: Vec<Export<'a>>,
    pub entry_points: Vec<EntryPoint>,
    preserved: Option<&'a Preserved>,
}

impl<'a> Fields<'a> {
    pub fn read(image: &Image<'a>, code: &Code<'_>, preserved: Option<&'a Preserved>) -> Result<Self> {
        let fixups = Fixups::parse(image)?;
        refuse_unmovable_pointers(image, &fixups)?;
        let method = |place: Addr| {
            let distance = image.word_at(place).filter(|&distance| distance != 0)? as i32;
            Some(Difference { place, size: 4, referent: place.offset(distance.into()), addend: 0, subtrahend: place })
        };
        let relocated = preserved.iter().flat_map(|preserved| &preserved.data_targets).filter_map(|target| {
            let (place, size, referent, addend) = (target.place, target.size.into(), target.referent, target.addend);
            Some(Difference { place, size, referent, addend, subtrahend: target.subtrahend? })
        });
        let methods = runtime::relative_methods(image, &fixups)?.into_iter().filter_map(method);
        Ok(Self {
            differences: relocated.chain(methods).collect(),
            preserved,
            fixups,
            function_starts: function_starts(image)?,
            data_in_code: data_in_code(image)?,
            unmarked_data: if preserved.is_none() { UnmarkedData::find(image, code)? } else { UnmarkedData::default() },
            pads: runtime::landing_pads(image)?.pads,
            exports: runtime::exports(image)?,
            entry_points: runtime::entry_points(image)?,
        })
    }

    /// How far the pointer at `place` leads from the symbol that it belongs to, as far as is known.
    #[inline]
    pub fn addend_at(&self, place: Addr) -> i64 {
        self.preserved.map_or(0, |preserved| preserved.addend_at(place))
    }

    /// The addresses of the symbols that pointers and differences belong to: their targets less their addends.
    pub fn anchors(&self) -> impl Iterator<Item = Addr> {
        let pointers = self.fixups.rebases.iter().map(|rebase| rebase.anchor(self.addend_at(rebase.place)));
        pointers.chain(self.differences.iter().flat_map(|difference| [difference.referent, difference.subtrahend]))
    }

    /// Forgets the differences in a section that is written anew.
    pub fn forget_differences_in(&mut self, section: Range<Addr>) {
        self.differences.retain(|difference| !section.contains(&difference.place));
    }

    /// The addresses that dyld calls or gives to other images.
    pub fn entries(&self) -> impl Iterator<Item = Addr> {
        self.exports.iter().flat_map(Export::addresses).chain(self.entry_points.iter().map(|entry| entry.addr))
    }

    /// Each bind that adds an offset to one of this image's own exports: its place, the export and the
    /// offset. The labels of a computed goto in a weak function are such binds. The offset cannot
    /// change, since another image's copy may be the one that is bound.
    pub fn binds_past_own_exports(&self) -> Vec<(Addr, Addr, i64)> {
        let mut binds = HashMap::<&[u8], Vec<&Bind>>::default();
        for bind in self.fixups.binds.iter().filter(|bind| bind.addend != 0) {
            binds.entry(bind.import.name).or_default().push(bind);
        }
        let mut found = Vec::new();
        for export in &self.exports {
            for bind in binds.get(&*export.name).into_iter().flatten() {
                found.extend(export.addresses().map(|addr| (bind.place, addr, bind.addend)));
            }
        }
        found
    }
}

fn refuse_unmovable_pointers(image: &Image<'_>, fixups: &Fixups<'_>) -> Result<()> {
    let [.., linkedit] = &image.segments[..] else { return Ok(()) };
    let data = image.segment("__TEXT").map_or(Addr(0), |text| text.range().end)..linkedit.addr;
    let places = fixups.rebases.iter().map(|rebase| rebase.place).chain(fixups.binds.iter().map(|bind| bind.place));
    for place in places {
        if !data.contains(&place) || image.bytes_from(place).is_none_or(|rest| rest.len() < 8) {
            bail!(Refused, "the pointer at {place} is not in the file's data segments");
        }
    }
    Ok(())
}
