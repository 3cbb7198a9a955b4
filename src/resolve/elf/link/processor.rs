//! What the objects' build attributes say of the processor, so that a link adds no instruction that
//! it lacks.

use std::ptr;

use scroll::{LE, Pread, Uleb128};

use crate::error::{Result, error};
use crate::reloc::elf_arm;
use crate::resolve::elf::file::string_at;
use crate::resolve::elf::program::{Object, Program};
use crate::resolve::elf::site::{Patch, Site};

const SHT_ARM_ATTRIBUTES: u32 = 0x7000_0003;
const TAG_FILE: u8 = 1;
const TAG_CPU_ARCH: u64 = 6;
const TAG_CPU_ARCH_PROFILE: u64 = 7;
const TAG_COMPATIBILITY: u64 = 32;
/// How far a Thumb call reaches without Thumb-2.
const THUMB1_REACH: i64 = 4 << 20;

/// The features of the processor. All the objects run on it, so it has whatever any of them uses.
#[derive(Default)]
pub(super) struct Processor {
    /// Each object's `Tag_CPU_arch`. With none, we take the processor to be ARMv7.
    architectures: Vec<u64>,
    thumb_only: bool,
}

impl Processor {
    pub fn of(program: &Program) -> Result<Self> {
        let mut processor = Self::default();
        for Object { unit, .. } in &program.objects {
            let Some(section) = unit.elf.of_type(SHT_ARM_ATTRIBUTES).next() else { continue };
            let tags = numeric_tags(section.data)
                .ok_or_else(|| error!(Malformed, "{}: the build attributes are damaged", unit.name))?;
            for (tag, value) in tags {
                match tag {
                    TAG_CPU_ARCH if !processor.architectures.contains(&value) && value < 256 => {
                        processor.architectures.push(value)
                    }
                    TAG_CPU_ARCH_PROFILE => processor.thumb_only |= value == u64::from(b'M'),
                    _ => {}
                }
            }
        }
        Ok(processor)
    }

    fn has(&self, feature: impl Fn(u64) -> bool) -> bool {
        self.architectures.is_empty() || self.architectures.iter().copied().any(feature)
    }

    /// What a resolved branch needs that the processor does not have.
    pub fn lacks(&self, site: &Site, patch: &Patch, through_veneer: bool) -> Option<&'static str> {
        let (from_thumb, to_thumb) = (elf_arm::leaves_thumb(patch.kind), elf_arm::enters_thumb(patch.kind));
        let value = patch.kind.formula.evaluate(&patch.operands);
        let is_long = through_veneer || !(-THUMB1_REACH..THUMB1_REACH).contains(&value);
        // 3 is ARMv5T and 8 is ARMv6T2. Of the later ones, ARMv6K and the baseline M profiles have no Thumb-2.
        let thumb2 = |arch| arch >= 8 && !matches!(arch, 9 | 11 | 12 | 16);
        match () {
            () if self.thumb_only && !to_thumb => Some("ARM code, which an M-profile processor cannot run"),
            () if !ptr::eq(site.kind, patch.kind) && from_thumb != to_thumb && !self.has(|arch| arch >= 3) => {
                Some("blx, which came with ARMv5T")
            }
            () if from_thumb && is_long && !self.has(thumb2) => {
                Some("Thumb-2, which the objects' architecture does not have")
            }
            () => None,
        }
    }
}

/// The whole-file attributes of the `aeabi` vendor that have a number for a value.
fn numeric_tags(section: &[u8]) -> Option<Vec<(u64, u64)>> {
    let (mut vendors, mut tags) = (section.strip_prefix(b"A")?, Vec::new());
    while !vendors.is_empty() {
        let vendor;
        (vendor, vendors) = vendors.split_at_checked(vendors.pread_with::<u32>(0, LE).ok()? as usize)?;
        let Some(scoped @ [TAG_FILE, ..]) = vendor.get(4..)?.strip_prefix(b"aeabi\0") else { continue };
        let data = scoped.get(5..scoped.pread_with::<u32>(1, LE).ok()? as usize)?;
        let at = &mut 0;
        while *at < data.len() {
            let tag = Uleb128::read(data, at).ok()?;
            let is_text = matches!(tag, 4 | 5) || tag > TAG_COMPATIBILITY && tag % 2 == 1;
            if !is_text {
                tags.push((tag, Uleb128::read(data, at).ok()?));
            }
            if is_text || tag == TAG_COMPATIBILITY {
                *at += string_at(data, *at as u32).ok()?.len() + 1;
            }
        }
    }
    Some(tags)
}
