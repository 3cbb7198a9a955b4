//! A pair of tiny images from one listing, in which a line may differ between the two.

use goblin::mach::constants::cputype::CPU_TYPE_ARM64;
use goblin::mach::constants::{S_ATTR_PURE_INSTRUCTIONS, S_NON_LAZY_SYMBOL_POINTERS};
use goblin::mach::header::{MH_EXECUTE, MH_MAGIC_64};
use goblin::mach::load_command::{LC_DATA_IN_CODE, LC_DYLD_INFO_ONLY, LC_FUNCTION_STARTS, LC_SEGMENT_64};

use crate::Addr;
use crate::arm64::{Insn, MemOp, Reg};

/// The GOT's first slot is rebased to `A`, its second is also bound, and the others are the stack
/// probe's and `objc_retain_x10`'s.
pub const GOT: u64 = 0x1000;
pub const TEXT: u64 = 0x4000;
/// Addresses of data: `A` and `B` share a page, and `FAR` has the offset of `A` in another.
pub const A: u64 = 0x2040;
pub const B: u64 = 0x2100;
pub const FAR: u64 = 0x3040;

#[derive(Clone, Copy)]
pub enum Op {
    Insn(Insn),
    Word(u32),
}

#[derive(Clone, Copy)]
pub enum Line {
    Code {
        before: Op,
        after: Op,
    },
    /// The next word starts a function.
    Function,
    /// The next two words are marked as data.
    Marked,
}

impl Line {
    /// This line in the original, and `new` in the rewritten image.
    pub fn to(self, new: Line) -> Line {
        let (Line::Code { before, .. }, Line::Code { after, .. }) = (self, new) else { panic!("not code") };
        Line::Code { before, after }
    }

    pub fn removed(self) -> Line {
        self.to(insn(Insn::Nop))
    }
}

pub const fn word(word: u32) -> Line {
    Line::Code { before: Op::Word(word), after: Op::Word(word) }
}

fn insn(insn: Insn) -> Line {
    Line::Code { before: Op::Insn(insn), after: Op::Insn(insn) }
}

pub const RET: Line = word(0xd65f_03c0);
pub const BRK: Line = word(0xd420_0020);

pub fn adrp(rd: u8, target: u64) -> Line {
    insn(Insn::Adrp { rd: Reg(rd), page: Addr(target).page() })
}

pub fn adr(rd: u8, target: u64) -> Line {
    insn(Insn::Adr { rd: Reg(rd), target: Addr(target) })
}

/// Adds the page offset of `target`.
pub fn add(rd: u8, rn: u8, target: u64) -> Line {
    insn(Insn::Add { rd: Reg(rd), rn: Reg(rn), imm: target as i64 & 0xfff })
}

pub fn ldr(rt: u8, rn: u8, target: u64) -> Line {
    insn(Insn::Access { op: MemOp::LOAD_X, rt: Reg(rt), rn: Reg(rn), offset: target as i64 & 0xfff })
}

pub fn literal(rt: u8, target: u64) -> Line {
    insn(Insn::Literal { op: MemOp::LOAD_X, rt: Reg(rt), target: Addr(target) })
}

pub fn store(rt: u32, rn: u32, target: u64) -> Line {
    word(0xf900_0000 | (target as u32 & 0xfff) << 7 | rn << 5 | rt)
}

/// `mov xd, #0`.
pub fn clear(rd: u32) -> Line {
    word(0xd280_0000 | rd)
}

/// `add xd, xn, xm`.
pub fn sum(rd: u32, rn: u32, rm: u32) -> Line {
    word(0x8b00_0000 | rm << 16 | rn << 5 | rd)
}

/// Branches count in words from themselves.
pub fn b(words: i32) -> Line {
    word(0x1400_0000 | words as u32 & 0x3ff_ffff)
}

pub fn bl(words: i32) -> Line {
    word(0x9400_0000 | words as u32 & 0x3ff_ffff)
}

pub fn b_eq(words: i32) -> Line {
    word(0x5400_0000 | (words as u32 & 0x7_ffff) << 5)
}

pub fn br(rn: u32) -> Line {
    word(0xd61f_0000 | rn << 5)
}

pub fn blr(rn: u32) -> Line {
    word(0xd63f_0000 | rn << 5)
}

/// The original image and the rewritten one. Both are unsigned, and based at zero.
pub fn images(listing: &[Line]) -> [Vec<u8>; 2] {
    let (mut code, mut starts, mut data) = ([Vec::new(), Vec::new()], Vec::new(), Vec::new());
    let mut last_start = 0;
    for line in listing {
        let pc = TEXT + code[0].len() as u64;
        match *line {
            Line::Code { before, after } => {
                for (code, op) in code.iter_mut().zip([before, after]) {
                    code.extend(u32::to_le_bytes(match op {
                        Op::Insn(insn) => insn.encode(Addr(pc)).unwrap_or_else(|| panic!("no word for {insn:?}")),
                        Op::Word(word) => word,
                    }));
                }
            }
            Line::Function => {
                gimli::leb128::write::unsigned(&mut starts, pc - std::mem::replace(&mut last_start, pc)).unwrap();
            }
            Line::Marked => data.extend(fields(&[pc as u32, 8 | 1 << 16])),
        }
    }
    code.map(|code| image(&code, &starts, &data))
}

fn fields(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

fn image(code: &[u8], starts: &[u8], data_in_code: &[u8]) -> Vec<u8> {
    // Pointers; in the one segment, at the GOT's offset; rebase two, or bind the last three.
    let rebases: &[u8] = b"\x11\x20\x80\x20\x52\x00";
    let binds: &[u8] = b"\x3e\x51\x70\x88\x20\x40_weak\0\x90\x40___chkstk_darwin\0\x90\x40_objc_retain_x10\0\x90\x00";
    let (got, text, size) = (GOT as u32, TEXT as u32, code.len() as u32);
    let mut end = text + size;
    let [rebase, bind, start, data] = [rebases, binds, starts, data_in_code].map(|table| {
        end += table.len() as u32;
        [end - table.len() as u32, table.len() as u32]
    });
    let name = |name: &str| format!("{name:\0<16}").into_bytes();
    let section = |section: &str, at: u32, size: u32, flags: u32| {
        [name(section), name("__TEXT"), fields(&[at, 0, size, 0, at, 2, 0, 0, flags, 0, 0, 0])].concat()
    };
    let commands = [
        fields(&[LC_SEGMENT_64, 232]),
        name("__TEXT"),
        fields(&[0, 0, end, 0, 0, 0, end, 0, 5, 5, 2, 0]),
        section("__got", got, 32, S_NON_LAZY_SYMBOL_POINTERS),
        section("__text", text, size, S_ATTR_PURE_INSTRUCTIONS),
        fields(&[LC_DYLD_INFO_ONLY, 48, rebase[0], rebase[1], bind[0], bind[1], 0, 0, 0, 0, 0, 0]),
        fields(&[LC_FUNCTION_STARTS, 16, start[0], start[1], LC_DATA_IN_CODE, 16, data[0], data[1]]),
    ]
    .concat();
    let mut image = fields(&[MH_MAGIC_64, CPU_TYPE_ARM64, 0, MH_EXECUTE, 4, commands.len() as u32, 0, 0]);
    image.extend(commands);
    image.resize(GOT as usize, 0);
    image.extend([A, A].map(u64::to_le_bytes).concat());
    image.resize(TEXT as usize, 0);
    [&image, code, rebases, binds, starts, data_in_code].concat()
}
