//! Veneers: short detours for a branch that cannot reach its target, or cannot change to the
//! target's instruction set. The ABI lets them overwrite `ip`.
//!
//! ```text
//! In the object        In the image
//! b far                b veneer             veneer:  ldr ip, [pc, #4]
//!                                                    add ip, pc, ip
//!                                                    bx  ip
//!                                                    .word far - .
//! ```

use foldhash::HashMap;

use super::ElfLink;
use crate::addr::Addr;
use crate::error::Result;
use crate::reloc::{Misfit, elf_arm};
use crate::resolve::elf::program::SymbolId;
use crate::resolve::elf::site::{Destination, Site};

/// How many bytes of code share a pool: half of what a conditional Thumb branch reaches.
pub(super) const RUN_SIZE: u64 = 512 << 10;
const VENEER_SIZE: u64 = 16;

/// The veneers that follow one run of code.
#[derive(Default)]
pub(super) struct Pool {
    pub addr: Addr,
    /// For each veneer, the first branch that needed it.
    pub sites: Vec<Site>,
    indices: HashMap<Key, usize>,
}

/// The branches that can share a veneer agree in all of these.
#[derive(PartialEq, Eq, Hash)]
struct Key {
    symbol: SymbolId,
    addend: i64,
    from_thumb: bool,
    to_thumb: bool,
}

fn key(site: &Site) -> Key {
    Key {
        symbol: site.symbol,
        addend: site.addend,
        from_thumb: elf_arm::leaves_thumb(site.kind),
        to_thumb: elf_arm::enters_thumb(site.kind),
    }
}

/// Whether a veneer would cure `misfit`. A 16-bit branch never gets one: it stays within a function, where
/// `ip` may be live.
pub(super) fn would_help(site: &Site, misfit: &Misfit) -> bool {
    site.is_branch() && site.kind.field.size == 4 && !matches!(misfit, Misfit::Misaligned { .. })
}

impl Pool {
    pub fn size(&self) -> u64 {
        VENEER_SIZE * self.sites.len() as u64
    }

    /// The veneer for a branch, which is in the branch's own instruction set.
    pub fn find(&self, site: &Site) -> Option<Destination> {
        let addr = self.addr + VENEER_SIZE * *self.indices.get(&key(site))? as u64;
        Some(Destination { addr, thumb: Some(elf_arm::leaves_thumb(site.kind)) })
    }
}

impl ElfLink<'_> {
    /// Adds the veneers that the current addresses call for, and returns whether it added any. Veneers are
    /// never removed, so repeating this comes to an end.
    pub(super) fn add_veneers(&mut self) -> Result<bool> {
        let mut added = false;
        for (section, _) in self.program.live_sections() {
            let Some(pool) = self.layout.placements[section].pool else { continue };
            for site in self.program.sites(section) {
                let site = site?;
                if site.is_branch() && self.direct(&site).is_err_and(|misfit| would_help(&site, &misfit)) {
                    let pool = &mut self.layout.pools[pool];
                    pool.indices.entry(key(&site)).or_insert_with(|| {
                        added = true;
                        pool.sites.push(site);
                        pool.sites.len() - 1
                    });
                }
            }
        }
        Ok(added)
    }

    /// The pool's code, which works at any load address.
    pub(super) fn veneer_words(&self, pool: &Pool) -> Vec<u32> {
        let veneer = |(index, site): (u64, &Site)| {
            let target = site.arrival(self.destination(site).0).pointer();
            let from_pc = |pc: u64| target.wrapping_sub((pool.addr + VENEER_SIZE * index + pc).0 as u32);
            if elf_arm::leaves_thumb(site.kind) {
                // ldr.w ip, [pc, #4]; add ip, pc; bx ip
                [0xc004_f8df, 0x4760_44fc, from_pc(8), 0]
            } else {
                // ldr ip, [pc, #4]; add ip, pc, ip; bx ip
                [0xe59f_c004, 0xe08f_c00c, 0xe12f_ff1c, from_pc(12)]
            }
        };
        (0..).zip(&pool.sites).flat_map(veneer).collect()
    }
}
