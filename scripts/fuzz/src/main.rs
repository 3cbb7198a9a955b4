//! One libFuzzer binary for every parser. `scripts/fuzz/run` builds and drives it.
//!
//! Most of a Mach-O file is padding, and most changes to it are refused at once. So an input is not
//! a file: its first two bytes choose a [`Case`], and the rest replaces one part of that case's
//! fixture. Checksums are then made right, and a whole command runs on the result.
//!
//! The current folder must hold a copy of `testdata`, which is written to.

#![no_main]

mod case;
mod commands;
mod mutator;
mod parts;
mod seals;
mod targets;

use std::cell::RefCell;
use std::path::Path;
use std::sync::OnceLock;
use std::{env, fs, panic};

use case::Case;

static CASES: OnceLock<Vec<Case>> = OnceLock::new();

thread_local! {
    /// Where the last panic was, and its message.
    static PANIC: RefCell<(String, String)> = RefCell::default();
}

libfuzzer_sys::fuzz_target!(init: prepare(), |input: &[u8]| run(input));
libfuzzer_sys::fuzz_mutator!(|buffer: &mut [u8], len: usize, max_len: usize, seed: u32| {
    mutator::mutate(buffer, len, max_len, seed)
});

fn prepare() {
    rayon::ThreadPoolBuilder::new().num_threads(1).use_current_thread().build_global().unwrap();
    let cases = CASES.get_or_init(|| targets::cases(&env::var("FUZZ_TARGET").unwrap()));
    for (number, case) in (0u16..).zip(cases) {
        fs::write(format!("corpus/seed-{number}"), [&number.to_le_bytes()[..], &case.seed()].concat()).unwrap();
    }
    let accepted = cases.iter().filter(|case| case.run(&case.original).is_ok_and(|accepted| accepted)).count();
    eprintln!("{accepted} of {} undamaged cases are accepted", cases.len());
    // libFuzzer would stop at the first panic, and find the same one at once when started again.
    panic::set_hook(Box::new(|info| {
        let place = info.location().map(|place| format!("{}-{}", place.file().replace('/', "_"), place.line()));
        PANIC.set((place.unwrap_or_default(), info.to_string()));
    }));
}

fn run(input: &[u8]) {
    let (Some((number, payload)), Some(cases)) = (input.split_first_chunk(), CASES.get()) else { return };
    let case = &cases[usize::from(u16::from_le_bytes(*number)) % cases.len()];
    let file = case.damaged(payload);
    if case.run(&file).is_err() {
        let (place, message) = PANIC.take();
        let find = format!("finds/panic-{place}");
        if !Path::new(&find).exists() {
            fs::write(&find, input).unwrap();
            fs::write(format!("{find}.file"), file).unwrap();
            eprintln!("PANIC with {}: {message}", case.path.display());
        }
    }
}
