//! `__unwind_info`: a 32-bit description of each function's frame, in a two-level index.

use scroll::{LE, Pread};

use crate::addr::Addr;
use crate::error::{Context, Result, bail, error};
use crate::read::Image;

/// The parts of a compact unwind encoding.
pub mod encoding {
    pub const NOT_FUNCTION_START: u32 = 0x8000_0000;
    pub const HAS_LSDA: u32 = 0x4000_0000;
    /// An index into the personalities, from 1.
    pub const PERSONALITY_MASK: u32 = 0x3000_0000;
    pub const PERSONALITY_SHIFT: u32 = 28;
    pub const MODE_MASK: u32 = 0x0f00_0000;
    /// In the DWARF modes, where the FDE starts in `__eh_frame`; 0 makes the unwinder search.
    pub const FDE_OFFSET_MASK: u32 = 0x00ff_ffff;
    pub const ARM64_FRAMELESS: u32 = 0x0200_0000;
    pub const ARM64_DWARF: u32 = 0x0300_0000;
    pub const ARM64_FRAME: u32 = 0x0400_0000;
    /// The frame's size is read from the function's own `sub` instruction.
    pub const X86_64_STACK_INDIRECT: u32 = 0x0300_0000;
    pub const X86_64_DWARF: u32 = 0x0400_0000;

    /// The offset that an encoding gives for its FDE, if it is in the DWARF mode of this processor.
    pub fn fde_offset(encoding: u32, cpu_type: u32) -> Option<usize> {
        let is_x86 = cpu_type == goblin::mach::constants::cputype::CPU_TYPE_X86_64;
        let mode = if is_x86 { X86_64_DWARF } else { ARM64_DWARF };
        (encoding & MODE_MASK == mode).then_some((encoding & FDE_OFFSET_MASK) as usize)
    }
}

/// The frame of all code from `start` to the next entry, which may be several functions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UnwindEntry {
    pub start: Addr,
    /// The compact encoding, or 0 if the code cannot be unwound.
    pub encoding: u32,
    pub lsda: Option<Addr>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct UnwindInfo {
    /// Ascending by start.
    pub entries: Vec<UnwindEntry>,
    /// The end of the last entry. ld64 puts it one byte past the end of the code.
    pub end: Addr,
    /// The slots that point to the personality functions.
    pub personalities: Vec<Addr>,
}

impl UnwindInfo {
    pub const REGULAR_PAGE: u32 = 2;
    pub const COMPRESSED_PAGE: u32 = 3;

    /// Reads the image's `__unwind_info`. The result is empty if there is no such section.
    pub fn parse(image: &Image<'_>) -> Result<Self> {
        Self::from_bytes(image.section("__TEXT", "__unwind_info").map_or(&[], |section| section.data), image.base())
    }

    /// Reads a section whose offsets count from `base`.
    pub fn from_bytes(data: &[u8], base: Addr) -> Result<Self> {
        let mut info = Self::default();
        if !data.is_empty() {
            info.read(data, base).context(|| "__unwind_info")?;
        }
        Ok(info)
    }

    /// The position of the entry that covers an address.
    pub fn index_at(&self, addr: Addr) -> Option<usize> {
        self.entries.partition_point(|entry| entry.start <= addr).checked_sub(1).filter(|_| addr < self.end)
    }

    /// The entry that covers an address.
    pub fn entry_at(&self, addr: Addr) -> Option<&UnwindEntry> {
        self.index_at(addr).map(|index| &self.entries[index])
    }

    /// The address at which the entry at `index` stops.
    pub fn end_of(&self, index: usize) -> Addr {
        self.entries.get(index + 1).map_or(self.end, |next| next.start)
    }

    /// The slot of the personality that an encoding names.
    pub fn personality(&self, encoding: u32) -> Option<Addr> {
        let number = (encoding & encoding::PERSONALITY_MASK) >> encoding::PERSONALITY_SHIFT;
        self.personalities.get(number.checked_sub(1)? as usize).copied()
    }

    /// The bits of an encoding that name the personality at `slot`, which is added to the list if it is
    /// new. `None` if the list already has three others, the most that an encoding can name.
    pub fn name_personality(&mut self, slot: Addr) -> Option<u32> {
        let index = self.personalities.iter().position(|&known| known == slot).unwrap_or(self.personalities.len());
        let bits = (index < 3).then(|| (index as u32 + 1) << encoding::PERSONALITY_SHIFT)?;
        if index == self.personalities.len() {
            self.personalities.push(slot);
        }
        Some(bits)
    }

    fn read(&mut self, data: &[u8], base: Addr) -> Result<()> {
        let header = |index: usize| data.pread_with::<u32>(index * 4, LE);
        if header(0)? != 1 {
            bail!(Refused, "version {} is not supported", header(0)?);
        }
        let common = rows::<1>(data, header(1)?, header(2)?)?;
        self.personalities = rows(data, header(3)?, header(4)?)?.iter().map(|&[slot]| base + wide(slot)).collect();
        let index = rows::<3>(data, header(5)?, header(6)?)?;
        let Some(([end, _, lsdas_end], pages)) = index.split_last() else { return Ok(()) };
        self.end = base + wide(*end);
        for &[first, page, _] in pages {
            let page = data.get(word(page) as usize..).unwrap_or_default();
            self.read_page(page, common, base, base + wide(first))?;
            if self.entries.len() > data.len() / 4 {
                bail!(Malformed, "its pages overlap");
            }
        }
        if !self.entries.is_sorted_by_key(|entry| entry.start) {
            bail!(Malformed, "its entries are out of order");
        }
        let lsdas_start = word(index[0][2]);
        self.attach_lsdas(rows(data, lsdas_start, word(*lsdas_end).wrapping_sub(lsdas_start) / 8)?, base)
    }

    fn read_page(&mut self, page: &[u8], common: &[[Word; 1]], base: Addr, first: Addr) -> Result<()> {
        let half = |at| page.pread_with::<u16>(at, LE).map(u32::from);
        match page.pread_with(0, LE)? {
            Self::REGULAR_PAGE => {
                for &[start, encoding] in rows(page, half(4)?, half(6)?)? {
                    self.entries.push(UnwindEntry { start: base + wide(start), encoding: word(encoding), lsda: None });
                }
            }
            Self::COMPRESSED_PAGE => {
                let local = rows::<1>(page, half(8)?, half(10)?)?;
                for &[entry] in rows(page, half(4)?, half(6)?)? {
                    let number = usize::from(entry[3]);
                    let Some(&[encoding]) = common.get(number).or_else(|| local.get(number - common.len())) else {
                        bail!(Malformed, "encoding {number} does not exist");
                    };
                    let start = first + (wide(entry) & 0x00ff_ffff);
                    self.entries.push(UnwindEntry { start, encoding: word(encoding), lsda: None });
                }
            }
            kind => bail!(Malformed, "a page is of unknown kind {kind}"),
        }
        Ok(())
    }

    /// Gives each entry its LSDA. The unwinder looks an LSDA up by the entry's exact start, so one that matches no
    /// entry is unused. So is the LSDA of an entry that lacks `HAS_LSDA`. lld lists such LSDAs for FDEs, and gets them
    /// wrong under `--icf`.
    fn attach_lsdas(&mut self, lsdas: &[[Word; 2]], base: Addr) -> Result<()> {
        if !lsdas.is_sorted_by_key(|&[function, _]| word(function)) {
            bail!(Malformed, "its LSDA index is out of order");
        }
        let mut lsdas = lsdas.iter().map(|&[function, lsda]| (base + wide(function), base + wide(lsda))).peekable();
        for entry in &mut self.entries {
            while lsdas.next_if(|&(function, _)| function < entry.start).is_some() {}
            let own = lsdas.peek().filter(|&&(function, _)| function == entry.start);
            entry.lsda = own.filter(|_| entry.encoding & encoding::HAS_LSDA != 0).map(|&(_, lsda)| lsda);
        }
        Ok(())
    }
}

type Word = [u8; 4];

fn word(bytes: Word) -> u32 {
    u32::from_le_bytes(bytes)
}

fn wide(bytes: Word) -> u64 {
    word(bytes).into()
}

/// An array of `count` rows of `N` words.
fn rows<const N: usize>(data: &[u8], offset: u32, count: u32) -> Result<&[[Word; N]]> {
    let words = data.get(offset as usize..).unwrap_or_default().as_chunks().0;
    words.as_chunks().0.get(..count as usize).ok_or_else(|| error!(Malformed, "a table passes the section's end"))
}
