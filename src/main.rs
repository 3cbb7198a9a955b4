//! The `macho-opt` command.

mod cli;

fn main() -> std::process::ExitCode {
    keep_freed_memory();
    cli::run()
}

/// By default glibc grows its heaps a page at a time and returns what is freed, so that each phase
/// of a run faults the same memory in again. Padding that is never touched costs nothing.
fn keep_freed_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it only sets a number, and no other thread exists yet.
    unsafe {
        libc::mallopt(libc::M_TOP_PAD, 64 << 20);
    }
}
