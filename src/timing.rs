//! How long each phase of a run takes, for `--time`.
//!
//! ```
//! macho_opt::timing::start();
//! let image = std::fs::read("testdata/sample/lld-nohints")?;
//! macho_opt::optimize::optimize(&image, &Default::default())?;
//! assert!(macho_opt::timing::finish().iter().any(|phase| phase.name == "verify"));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// All the runs of one phase or pass.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Phase {
    /// What it does, in a word or two.
    pub name: &'static str,
    /// When it first began, counted from [`start`].
    pub began: Duration,
    /// The wall time of its runs together. Phases run side by side, so these may add up to more than the whole.
    pub took: Duration,
    /// How often it ran.
    pub runs: usize,
}

struct Record {
    origin: Instant,
    phases: Vec<Phase>,
}

fn record() -> MutexGuard<'static, Option<Record>> {
    static RECORD: Mutex<Option<Record>> = Mutex::new(None);
    RECORD.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Starts to time all that this process does through the library, on any thread.
pub fn start() {
    *record() = Some(Record { origin: Instant::now(), phases: Vec::new() });
}

/// Stops the timing, and gives the phases in the order in which they began.
pub fn finish() -> Vec<Phase> {
    let mut phases = record().take().map_or_else(Vec::new, |record| record.phases);
    phases.sort_by_key(|phase| phase.began);
    phases
}

/// Does `work`, and counts its time for the phase `name`.
pub(crate) fn timed<T>(name: &'static str, work: impl FnOnce() -> T) -> T {
    let began = Instant::now();
    let result = work();
    add(name, began);
    result
}

fn add(name: &'static str, began: Instant) {
    let took = began.elapsed();
    let Some(Record { origin, phases }) = &mut *record() else { return };
    match phases.iter_mut().find(|phase| phase.name == name) {
        Some(phase) => (phase.took, phase.runs) = (phase.took + took, phase.runs + 1),
        None => phases.push(Phase { name, began: began.saturating_duration_since(*origin), took, runs: 1 }),
    }
}
