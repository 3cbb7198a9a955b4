//! Changes one whole number. libFuzzer's own changes seldom hit a field squarely with an extreme value.

use fastrand::Rng;

/// The bytes that choose the case.
const START: usize = 2;

/// Returns the input's new length. Half of all changes are left to libFuzzer.
pub fn mutate(buffer: &mut [u8], len: usize, max_len: usize, seed: u32) -> usize {
    let random = &mut Rng::with_seed(seed.into());
    if random.bool() || len < START + 8 || len > max_len {
        return libfuzzer_sys::fuzzer_mutate(buffer, len, max_len);
    }
    let mut payload = buffer[START..len].to_vec();
    let at = random.usize(..=payload.len() - 8);
    if payload.is_ascii() {
        replace_word(&mut payload, at, random);
    } else if random.u8(..4) == 0 {
        let mut value = extreme(64, random);
        let mut leb128 = Vec::new();
        while value >= 0x80 {
            leb128.push(value as u8 | 0x80);
            value >>= 7;
        }
        payload.splice(at..=at, leb128.into_iter().chain([value as u8]));
    } else {
        let width = [1, 2, 4, 4, 8][random.usize(..5)];
        let field = |at: usize| u64::from_le_bytes(*payload[at / width * width..].first_chunk().unwrap());
        let value = match random.u8(..3) {
            0 => extreme(8 * width as u32, random),
            1 => field(at).wrapping_add_signed(random.i64(-4..=4) << random.u32(..15)),
            _ => field(random.usize(..=payload.len() - 8)),
        };
        payload[at / width * width..][..width].copy_from_slice(&value.to_le_bytes()[..width]);
    }
    payload.truncate(max_len - START);
    buffer[START..][..payload.len()].copy_from_slice(&payload);
    START + payload.len()
}

/// A number near zero, a power of two or the end of its range.
fn extreme(bits: u32, random: &mut Rng) -> u64 {
    let near = [0, 1u64 << (bits - 1), 1 << random.u32(..bits)][random.usize(..3)];
    near.wrapping_add_signed(random.i64(-2..=1) << random.u32(..4))
}

fn replace_word(text: &mut Vec<u8>, at: usize, random: &mut Rng) {
    let is_gap = |byte: &u8| !byte.is_ascii_alphanumeric();
    let start = text[..at].iter().rposition(is_gap).map_or(0, |gap| gap + 1);
    let end = text[at..].iter().position(is_gap).map_or(text.len(), |gap| at + gap);
    let value = extreme(64, random);
    let number = if text[start..].starts_with(b"0x") { format!("{value:#x}") } else { value.to_string() };
    text.splice(start..end, number.into_bytes());
}
