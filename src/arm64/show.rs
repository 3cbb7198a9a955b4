//! Instructions as text.

use yaxpeax_arch::{Decoder, U8Reader};
use yaxpeax_arm::armv8::a64::{InstDecoder, Instruction};

use super::{Insn, pc_relative};
use crate::addr::Addr;

fn decode(word: u32) -> Option<Instruction> {
    InstDecoder::default().decode(&mut U8Reader::new(&word.to_le_bytes())).ok()
}

/// Whether a full decoder knows `word`.
pub fn is_instruction(word: u32) -> bool {
    decode(word).is_some()
}

/// The assembly for `word` at `pc`, with any pc-relative operand as an absolute address.
pub fn disassemble(word: u32, pc: Addr) -> String {
    let Some(decoded) = decode(word) else { return format!(".long {word:#010x}") };
    let text = decoded.to_string();
    let target = match Insn::decode(word, pc) {
        Insn::Adrp { page, .. } => Some(page),
        _ => pc_relative(word).map(|field| pc.offset(field.decode(word.into()))),
    };
    match (target, text.rsplit_once(' ')) {
        (Some(target), Some((start, _relative))) => format!("{start} {target}"),
        _ => text,
    }
}
