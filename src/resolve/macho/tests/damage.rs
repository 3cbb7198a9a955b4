//! Damaged inputs give an error or an image, and never a panic.

use super::*;
use crate::resolve::Fixups;

/// `MACHO_OPT_ROUNDS` asks for a longer run.
#[test]
fn changing_a_few_bytes_never_panics() {
    let rounds = std::env::var("MACHO_OPT_ROUNDS").map_or(60, |rounds| rounds.parse().unwrap());
    let folder = tempfile::tempdir().unwrap();
    let (damaged, out) = (folder.path().join("damaged"), folder.path().join("out"));
    let cases: [&[&str]; _] = [
        &["first.o", "second.o", "libmembers.a", "libSystem.tbd"],
        &["kinds-arm64-ld64.o", "libSystem.tbd"],
        &["kinds-x86_64-ld64.o", "libSystem.tbd"],
        &["frames-arm64.o", "libSystem.tbd"],
        &["frames-x86_64.o", "libSystem.tbd"],
        &["libSystem.tbd", "kinds-arm64-ld64.o"],
    ];
    let mut random = fastrand::Rng::with_seed(5);
    for case in cases {
        let mut inputs: Vec<_> = case.iter().map(|name| fixture(name)).collect();
        let intact = fs::read(std::mem::replace(&mut inputs[0], damaged.clone())).unwrap();
        let mut linked = 0;
        for _ in 0..rounds {
            let mut bytes = intact.clone();
            for _ in 0..random.usize(1..4) {
                let at = random.usize(..bytes.len());
                bytes[at] = [0, 0xff, bytes[at] ^ 1 << random.u8(..8), random.u8(..)][random.usize(..4)];
            }
            fs::write(&damaged, bytes).unwrap();
            let fixups = random.choice([Fixups::Chained, Fixups::Opcodes]);
            let _ = resolve::list(&inputs, &Options::default(), |listing| listing.for_each(|_| {}));
            let options = Options {
                fixups,
                dead_strip: random.bool(),
                dylib: random.bool(),
                map: Some(out.with_extension("map")),
                ..Options::default()
            };
            if resolve::link(&inputs, &out, &options).is_ok() {
                Image::parse(&fs::read(&out).unwrap()).unwrap();
                linked += 1;
            }
        }
        assert!(0 < linked && linked < rounds, "{case:?}: {linked} of {rounds} linked");
    }
}
