//! The readers and writers of an image's tables, and their rewriting through an address map.

mod debug_info;
mod reading;
mod unwinding;
mod writing;

use std::ops::Range;

use fastrand::Rng;

use crate::Addr;
use crate::read::{Image, Symbols, function_starts};
use crate::remap::{AddressMap, MapBuilder};
use crate::tests::support::testdata;

fn load(name: &str) -> Vec<u8> {
    std::fs::read(testdata(name)).unwrap()
}

/// Each function, up to the next.
fn functions(image: &Image<'_>) -> Vec<Range<Addr>> {
    let text = image.section("__TEXT", "__text").unwrap().range();
    let starts = function_starts(image).unwrap().into_iter().filter(|start| text.start < *start && *start < text.end);
    let bounds: Vec<_> = [text.start].into_iter().chain(starts).chain([text.end]).collect();
    bounds.windows(2).map(|pair| pair[0]..pair[1]).collect()
}

fn function_named(image: &Image<'_>, name: &str) -> Range<Addr> {
    let symbols = Symbols::parse(image).unwrap();
    let start =
        symbols.iter().filter(|symbol| symbols.name(symbol) == name.as_bytes()).find_map(|symbol| symbol.addr());
    functions(image).into_iter().find(|function| Some(function.start) == start).unwrap()
}

fn instructions(range: Range<Addr>) -> impl Iterator<Item = Addr> {
    (range.start.0..range.end.0).step_by(4).map(Addr)
}

/// Deletes, outlines, pads and folds at random, after 16 bytes of new code. `rigid` stays whole.
fn random_map(image: &Image<'_>, rigid: &[Range<Addr>], seed: u64) -> AddressMap {
    let (mut random, functions) = (Rng::with_seed(seed), functions(image));
    let text = functions[0].start..functions[functions.len() - 1].end;
    let mut builder = MapBuilder::new(text.clone());
    builder.insert(16);
    for function in functions {
        let size = (function.end - function.start) as u64;
        if rigid.iter().any(|held| held.start < function.end && function.start < held.end) {
            builder.keep(size);
        } else if function.start != text.start && random.u8(..6) == 0 {
            builder.fold(size, text.start, random.bool());
        } else {
            builder.keep(4);
            while builder.old_position() < function.end {
                match random.u8(..10) {
                    0 => builder.delete(4),
                    1 if function.end - builder.old_position() >= 12 => {
                        builder.replace(4);
                        builder.delete(8);
                    }
                    _ => builder.keep(4),
                }
            }
        }
        builder.insert(4 * random.u64(..2));
    }
    // Moving up, not down, keeps old and new addresses apart even in a small image.
    builder.finish(text.start + 0x1_0040, 0x2_0000)
}

/// A copy with a few bytes of `range` changed.
fn damaged(data: &[u8], range: Range<usize>, random: &mut Rng) -> Vec<u8> {
    let mut copy = data.to_vec();
    for _ in 0..random.u8(1..4) {
        copy[random.usize(range.clone())] = [0, 0x7f, 0x80, 0xff, random.u8(..), random.u8(..)][random.usize(..6)];
    }
    copy
}
