//! `--time`: a table of the phases, on the standard error so that it does not disturb a report.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use macho_opt::timing;

/// Does `work`, and then prints where its time went.
pub fn show<T>(work: impl FnOnce() -> T) -> T {
    timing::start();
    let began = Instant::now();
    let result = work();
    // A closed standard error is no reason to fail the command.
    let _ = write(&mut io::stderr().lock(), began.elapsed());
    result
}

fn write(out: &mut dyn Write, whole: Duration) -> io::Result<()> {
    let ms = |time: Duration| 1000.0 * time.as_secs_f64();
    writeln!(out, "{:<20}{:>12}{:>12}{:>7}", "Phase", "began, ms", "took, ms", "runs")?;
    for phase in timing::finish() {
        writeln!(out, "{:<20}{:>12.1}{:>12.1}{:>7}", phase.name, ms(phase.began), ms(phase.took), phase.runs)?;
    }
    writeln!(out, "{:<20}{:>24.1}", "all", ms(whole))
}
