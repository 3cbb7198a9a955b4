//! Checking one relocation against the image.
//!
//! We work forward from the symbol wherever its address is known. The linker alone knows where it
//! put a GOT entry, a veneer or a PLT entry, so there we read the address from the field, and then
//! check that what is at that address reaches the referent.

use goblin::elf::reloc as r;
use goblin::elf32::section_header::{SHF_ALLOC, SHF_COMPRESSED, SHF_STRINGS, SHN_ABS};
use goblin::elf32::sym::{STT_GNU_IFUNC, STT_SECTION};

use super::Linked;
use super::detour::{Exit, follow};
use super::image::Fixup;
use crate::addr::Addr;
use crate::reloc::{Kind, Misfit, elf_arm};
use crate::resolve::Mismatch;
use crate::resolve::elf::file::word_at;
use crate::resolve::elf::program::{Definition, SectionId};
use crate::resolve::elf::site::{Access, Destination, Patch, Site};

/// Why a relocation does not count as a match.
pub(super) enum Verdict {
    Differs(Box<Mismatch>),
    Uncompared(&'static str),
    Dead,
}

type Checked<T = ()> = Result<T, Verdict>;

/// What a relocation refers to, as far as we can tell.
#[derive(Clone, Copy)]
enum Referent {
    At {
        to: Destination,
        moves_with_image: bool,
    },
    /// An offset into a section whose pieces the linker merged.
    Merged(SectionId, u32),
    /// A weak undefined symbol, or one that the loader must find.
    Undefined,
}

pub(super) struct Check<'c> {
    pub linked: &'c Linked<'c>,
    pub site: Site,
    pub p: Addr,
    /// The image's bytes at the place.
    pub found: &'c [u8],
}

impl Check<'_> {
    pub fn run(&self) -> Checked {
        let Self { linked, site, .. } = self;
        if site.is_marker() || site.is(&elf_arm::BASE_PREL) {
            return self.expect(Destination::default(), Addr(0));
        }
        let loaded = linked.program.sections[site.section].has(SHF_ALLOC);
        if loaded && site.is_pointer() && linked.image.fixup(self.p) == Some((r::R_ARM_ABS32, self.name())) {
            return self.expect(Destination::default(), Addr(0));
        }
        let referent = self.referent()?;
        if let Some(access) = site.access() {
            return self.check_slot(access, referent);
        }
        let to = match referent {
            Referent::At { to, .. } => to,
            Referent::Merged(section, offset) => self.merged(section, offset)?,
            Referent::Undefined if loaded => site.nowhere(self.p, &linked.image.origins),
            Referent::Undefined => Destination::default(),
        };
        match self.expect(to, Addr(0)) {
            Err(direct) if site.is_branch() || site.is(&elf_arm::PREL31) => {
                self.check_detour(referent).unwrap_or(Err(direct))
            }
            Ok(()) if loaded && site.is_pointer() && !self.is_fixed_up(linked.image.fixup(self.p), referent) => {
                Err(self.differs("the pointer does not have the dynamic relocation that it needs"))
            }
            direct => direct,
        }
    }

    fn name(&self) -> &[u8] {
        self.linked.program.symbols[self.site.symbol].name
    }

    fn referent(&self) -> Checked<Referent> {
        let Linked { program, image, rows, .. } = self.linked;
        let symbol = &program.symbols[self.site.symbol];
        let is_global = program.globals.get(symbol.name) == Some(&self.site.symbol);
        // A weak definition may have lost to one in a file that we were not given, and the linker
        // may make a PLT entry stand for an indirect function.
        let negotiable = symbol.is_weak() || symbol.kind == STT_GNU_IFUNC;
        let at =
            |value, moves_with_image| Referent::At { to: Destination::of_symbol(value, symbol.kind), moves_with_image };
        Ok(match (symbol.definition, image.globals.get(symbol.name).filter(|_| is_global)) {
            (Definition::Absolute(value), _) => at(Addr(value.into()), false),
            (Definition::InSection(section, _), _) if program.sections[section].has(SHF_COMPRESSED) => {
                return Err(Verdict::Uncompared("the referent's section is compressed"));
            }
            (Definition::InSection(section, offset), theirs) if !negotiable || theirs.is_none() => {
                match rows[section] {
                    Some(row) => at(row.section.addr + offset.into(), true),
                    None => Referent::Merged(section, offset),
                }
            }
            (_, Some(theirs)) if theirs.is_defined() || theirs.sym.st_value != 0 => {
                let absolute = u32::from(theirs.sym.st_shndx) == SHN_ABS;
                Referent::At { to: image.destination(theirs), moves_with_image: !absolute }
            }
            (_, Some(_)) => Referent::Undefined,
            // Debugging information stays behind when the code that it describes is dropped.
            _ if !program.sections[self.site.section].has(SHF_ALLOC) && (!is_global || image.has_symbols) => {
                return Err(Verdict::Dead);
            }
            _ => return Err(Verdict::Uncompared("neither the inputs nor the image's symbols place the referent")),
        })
    }

    /// The `S` for a piece of a merged section. If the symbol is the section's own, the addend picks the piece.
    fn merged(&self, section: SectionId, offset: u32) -> Checked<Destination> {
        let Linked { program, merged, .. } = self.linked;
        let picks = if program.symbols[self.site.symbol].kind == STT_SECTION { self.site.addend } else { 0 };
        let (section, offset) = (&program.sections[section], (i64::from(offset) + picks) as usize);
        let referent = |addr: Addr| Destination { addr: addr.offset(-picks), thumb: None };
        let mut candidates = merged.find(section, offset).map(referent).peekable();
        // Among aligned strings, padding looks like an empty string and a wide character like a short
        // one. So the real copy may be another, at the tail of a longer string.
        let is_whole = self.site.kind.field.mask() == u64::from(u32::MAX);
        let doubtful =
            section.has(SHF_STRINGS) && section.align() > 1 && (is_whole || section.data.get(offset) == Some(&0));
        let first = candidates.peek().copied().filter(|_| !doubtful);
        if let Some(to) = candidates.find(|&to| self.holds(&self.site, to, Addr(0))).or(first) {
            return Ok(to);
        } else if !is_whole {
            return Err(Verdict::Uncompared("half of the address of a string that is the tail of another"));
        }
        let claimed = self.claimed().offset(picks - self.site.addend);
        match merged.is_at(section, offset, claimed) {
            true => Ok(referent(claimed)),
            false => Err(self.differs(format_args!("the string or constant is not at {claimed}"))),
        }
    }

    /// The `S + A` or `G + A` that the image's field stands for.
    fn claimed(&self) -> Addr {
        let (kind, origins) = (self.linked_kind(), &self.linked.image.origins);
        let value = kind.field.read(self.found, 0).unwrap_or_default();
        Addr(kind.formula.solve(value, self.p, origins.get(kind.formula.origin, self.p)).0 & u64::from(u32::MAX))
    }

    /// The row for the image's instruction, which may be a `blx` where the object has a `bl`.
    fn linked_kind(&self) -> &'static Kind {
        let opcode = |word: u32, kind: &Kind| u64::from(word) & !kind.field.mask();
        let exchanged = elf_arm::exchange(self.site.kind, self.site.word);
        let matching = exchanged.filter(|&(kind, word)| opcode(word, kind) == opcode(word_at(self.found, 0), kind));
        matching.map_or(self.site.kind, |(kind, _)| kind)
    }

    /// Whether a word that points at the referent has the dynamic relocation that it needs, if it needs one.
    fn is_fixed_up(&self, fixup: Option<Fixup>, referent: Referent) -> bool {
        let moves = !matches!(referent, Referent::Undefined | Referent::At { moves_with_image: false, .. });
        match fixup {
            None => !(moves && self.linked.image.needs_relative),
            Some((r_type, _)) => moves && matches!(r_type, r::R_ARM_RELATIVE | r::R_ARM_IRELATIVE),
        }
    }

    fn check_slot(&self, access: Access, referent: Referent) -> Checked {
        let g = self.claimed().offset(-self.site.addend);
        self.expect(Destination::default(), g)?;
        match self.slot_serves(g, access, referent) {
            Some(true) => Ok(()),
            _ => Err(self.differs(format_args!("{g} is not the referent's GOT entry"))),
        }
    }

    fn slot_serves(&self, g: Addr, access: Access, referent: Referent) -> Option<bool> {
        let image = &self.linked.image;
        let (word, fixup) = image.slot(g)?;
        let (looked_up, own) = (|r_type| Some((r_type, self.name())), |r_type| Some((r_type, &b""[..])));
        let from = |origin: Addr| match referent {
            Referent::At { to, .. } => (to.addr - origin) as u32,
            _ => 0,
        };
        let own_module = fixup == own(r::R_ARM_TLS_DTPMOD32) || (word, fixup) == (1, None) && image.is_program;
        Some(match access {
            Access::Address => {
                fixup == looked_up(r::R_ARM_GLOB_DAT)
                    || self.points_at(word, referent) && self.is_fixed_up(fixup, referent)
            }
            Access::InitialExec => {
                fixup == looked_up(r::R_ARM_TLS_TPOFF32)
                    || (word, fixup) == (from(image.origins.tls), own(r::R_ARM_TLS_TPOFF32))
                    || (word, fixup) == (from(image.origins.thread_pointer()), None)
            }
            Access::GeneralDynamic => {
                let offset = image.slot(g + 4)?;
                (own_module || fixup == looked_up(r::R_ARM_TLS_DTPMOD32))
                    && (offset == (from(image.origins.tls), None) || offset.1 == looked_up(r::R_ARM_TLS_DTPOFF32))
            }
            Access::LocalDynamic => own_module && image.slot(g + 4)? == (0, None),
        })
    }

    fn points_at(&self, word: u32, referent: Referent) -> bool {
        let Linked { program, merged, .. } = self.linked;
        match referent {
            Referent::At { to, .. } => word == to.pointer(),
            Referent::Merged(section, offset) => {
                merged.is_at(&program.sections[section], offset as usize, Addr(word.into()))
            }
            Referent::Undefined => word == 0,
        }
    }

    /// Follows a branch through veneers and the PLT, and checks where it ends. `None` if the branch uses neither.
    fn check_detour(&self, referent: Referent) -> Option<Checked> {
        const MOST_HOPS: usize = 4;
        let (image, site) = (&self.linked.image, &self.site);
        let (bias, thumb) =
            if site.is_branch() { (site.pc_bias(), elf_arm::enters_thumb(self.linked_kind())) } else { (0, false) };
        let mut at = Destination { addr: self.claimed().offset(bias), thumb: Some(thumb) };
        if !image.is_synthetic_code(at.addr) || !self.holds(&Site { addend: -bias, ..*site }, at, Addr(0)) {
            return None;
        }
        let goes_elsewhere = |at: Addr| {
            Some(Err(self.differs(format_args!("the veneer or PLT entry at {at} does not lead to the referent"))))
        };
        // A label that is not a function shows its instruction set only by its own low bit.
        let arrives = |next: Destination, to: Destination| {
            next == site.arrival(to) || to.thumb.is_none() && next == Destination::code(site.arrival(to).addr)
        };
        for _ in 0..MOST_HOPS {
            match (follow(image, at), referent) {
                (Some(Exit::To(next)), Referent::At { to, .. }) if arrives(next, to) => return Some(Ok(())),
                (Some(Exit::To(next)), _) if image.is_synthetic_code(next.addr) => at = next,
                (Some(Exit::Through(slot)), _) => {
                    let serves = |(word, fixup)| match fixup {
                        Some((r::R_ARM_JUMP_SLOT, name)) => name == self.name(),
                        Some((r::R_ARM_IRELATIVE, _)) => self.points_at(word, referent),
                        _ => false,
                    };
                    return if image.slot(slot).is_some_and(serves) { Some(Ok(())) } else { goes_elsewhere(at.addr) };
                }
                (None, _)
                    if image.starts.contains(&at.addr)
                        && follow(image, Destination { thumb: at.thumb.map(|thumb| !thumb), ..at }).is_none() =>
                {
                    return Some(Err(Verdict::Uncompared("a veneer of a form that we do not know")));
                }
                _ => break,
            }
        }
        goes_elsewhere(at.addr)
    }

    fn patch(&self, site: &Site, to: Destination, g: Addr) -> Result<Patch, Misfit> {
        site.patch(self.p, to, g, &self.linked.image.origins)
    }

    fn holds(&self, site: &Site, to: Destination, g: Addr) -> bool {
        self.patch(site, to, g).is_ok_and(|patch| patch.bytes() == self.found)
    }

    fn expect(&self, to: Destination, g: Addr) -> Checked {
        match self.patch(&self.site, to, g) {
            Ok(patch) if patch.bytes() == self.found => Ok(()),
            Ok(patch) => Err(Verdict::Differs(
                Mismatch::of_bytes(&self.linked.program.entry(&self.site, &patch), self.found).into(),
            )),
            Err(misfit) => Err(self.differs(misfit)),
        }
    }

    fn differs(&self, cause: impl ToString) -> Verdict {
        self.linked.differs(&self.site, self.p, cause)
    }
}
