//! Two faults that the system reports by signal, turned into ordinary errors.

use libc::{SIGBUS, SIGXFSZ, c_int, sighandler_t};

pub fn install() {
    // SAFETY: both handlers make only calls that are safe in a signal handler.
    unsafe {
        libc::signal(SIGBUS, mapped_file_failed as *const () as sighandler_t);
        libc::signal(SIGXFSZ, let_the_write_fail as *const () as sighandler_t);
    }
}

/// No output is in place before it is complete, so stopping at once damages nothing.
extern "C" fn mapped_file_failed(_: c_int) {
    const MESSAGE: &str = "error: a file was truncated, or its disk failed or filled up, while it was in use\n";
    // SAFETY: the buffer is valid for its length.
    unsafe {
        libc::write(libc::STDERR_FILENO, MESSAGE.as_ptr().cast(), MESSAGE.len());
        libc::_exit(super::REFUSED.into());
    }
}

/// Catches `SIGXFSZ` so that the write returns an error. Ignoring the signal would do that too, but a linker
/// that we run would inherit the setting.
extern "C" fn let_the_write_fail(_: c_int) {}
