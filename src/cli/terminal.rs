//! Standard output and standard error.

use std::io::{self, BufWriter, Write};

use macho_opt::{Error, ErrorKind, Result, printable};

/// Writes to standard output through a buffer. A reader that has gone away is not an error.
pub fn print(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let mut out = BufWriter::with_capacity(1 << 16, io::stdout().lock());
    match write(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Error::new(ErrorKind::Io, format_args!("standard output: {error}")))
        }
        _ => Ok(()),
    }
}

/// Writes one JSON document to standard output.
pub fn print_json(document: &impl serde::Serialize) -> Result<()> {
    print(|out| {
        serde_json::to_writer_pretty(&mut *out, document)?;
        writeln!(out)
    })
}

pub fn print_error(error: &Error) {
    let style = anstyle::AnsiColor::Red.on_default().bold();
    // With standard error gone there is nowhere left to report to.
    let _ = writeln!(anstream::stderr(), "{style}error:{style:#} {}", printable(&error.to_string()));
}
