//! Finds where a veneer or a PLT entry goes.
//!
//! Linkers have many forms of each, but all build one address in `ip` from a handful of instructions. So we
//! emulate those instructions instead of matching whole sequences.

use super::image::Image;
use crate::addr::Addr;
use crate::reloc::{Kind, elf_arm};
use crate::resolve::elf::site::Destination;

const MOST_INSTRUCTIONS: usize = 6;

pub(super) enum Exit {
    To(Destination),
    /// The code jumps through the pointer at this address.
    Through(Addr),
}

enum Step {
    /// The instruction sets `ip` to the first value. The second is the instruction's size.
    Set(u32, u32),
    Leave(Exit),
}

/// Emulates the code at `entry` until it jumps. `None` if it has an instruction that we do not know.
pub(super) fn follow(image: &Image, entry: Destination) -> Option<Exit> {
    let (mut pc, mut ip) = (entry.addr.0 as u32, None);
    for _ in 0..MOST_INSTRUCTIONS {
        let step = if entry.thumb == Some(true) { thumb(image, pc, ip) } else { arm(image, pc, ip) };
        match step? {
            Step::Set(value, size) => (pc, ip) = (pc.wrapping_add(size), Some(value)),
            Step::Leave(exit) => return Some(exit),
        }
    }
    None
}

fn arm(image: &Image, at: u32, ip: Option<u32>) -> Option<Step> {
    let (word, pc) = (image.word(addr(at))?, at.wrapping_add(8));
    let (offset, rotated) = (word & 0xfff, (word & 0xff).rotate_right(word >> 7 & 0x1e));
    let set = |value| Some(Step::Set(value, 4));
    match word {
        0xe12f_ff1c => jump(ip?),                                                        // bx ip
        0xe08c_c00f | 0xe08f_c00c => set(ip?.wrapping_add(pc)),                          // add ip, ip, pc
        0xe08f_f00c => jump(ip?.wrapping_add(pc)),                                       // add pc, pc, ip
        0xe51f_f004 => jump(image.word(addr(pc.wrapping_sub(4)))?),                      // ldr pc, [pc, #-4]
        _ if word >> 24 == 0xea => jump(pc.wrapping_add(field(&elf_arm::JUMP24, word))), // b
        _ => match word >> 12 {
            0xe28fc => set(pc.wrapping_add(rotated)),                   // add ip, pc, #n
            0xe28cc => set(ip?.wrapping_add(rotated)),                  // add ip, ip, #n
            0xe59fc => set(image.word(addr(pc.wrapping_add(offset)))?), // ldr ip, [pc, #n]
            0xe59cf | 0xe5bcf => Some(Step::Leave(Exit::Through(addr(ip?.wrapping_add(offset))))), // ldr pc, [ip, #n]
            high if high & 0xfff0f == 0xe300c => set(field(&elf_arm::MOVW_ABS_NC, word)), // movw ip, #n
            high if high & 0xfff0f == 0xe340c => set(ip? & 0xffff | field(&elf_arm::MOVT_ABS, word)), // movt ip, #n
            _ => None,
        },
    }
}

fn thumb(image: &Image, at: u32, ip: Option<u32>) -> Option<Step> {
    // The last instruction may be the last halfword of its section.
    let word = image.word(addr(at)).or_else(|| Some(image.word(addr(at.wrapping_sub(2)))? >> 16))?;
    let pc = at.wrapping_add(4);
    match (word & 0xffff, word & 0x8f00_fbf0) {
        (0x4760, _) => jump(ip?),                                                       // bx ip
        (0x44fc, _) => Some(Step::Set(ip?.wrapping_add(pc), 2)),                        // add ip, pc
        (0x4778, _) => Some(Step::Leave(Exit::To(Destination::code(addr(pc))))),        // bx pc
        (_, 0x0c00_f240) => Some(Step::Set(field(&elf_arm::THM_MOVW_ABS_NC, word), 4)), // movw ip, #n
        (_, 0x0c00_f2c0) => Some(Step::Set(ip? & 0xffff | field(&elf_arm::THM_MOVT_ABS, word), 4)), // movt ip, #n
        _ if word == 0xf000_f8dc => Some(Step::Leave(Exit::Through(addr(ip?)))),        // ldr.w pc, [ip]
        _ if word & 0xd000_f800 == 0x9000_f000 => jump(pc.wrapping_add(field(&elf_arm::THM_JUMP24, word)) | 1), // b.w
        _ => None,
    }
}

fn jump(pointer: u32) -> Option<Step> {
    Some(Step::Leave(Exit::To(Destination::code(addr(pointer)))))
}

fn field(kind: &Kind, word: u32) -> u32 {
    kind.field.decode(word.into()) as u32
}

fn addr(value: u32) -> Addr {
    Addr(value.into())
}
