//! Standard output and standard error.

use std::fmt::Display;
use std::io::{self, BufWriter, Write};

use anstyle::{AnsiColor, Style};
use indicatif::{ProgressBar, ProgressStyle};
use macho_opt::release::Progress;
use macho_opt::{Error, ErrorKind, JSON_VERSION, Result, printable};
use serde::Serialize;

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

/// Writes one JSON document to standard output: the format's version, and then `fields`.
pub fn print_json(fields: &impl Serialize) -> Result<()> {
    print(|out| write_json(out, fields))
}

pub fn write_json(out: &mut dyn Write, fields: &impl Serialize) -> io::Result<()> {
    #[derive(Serialize)]
    struct Document<T> {
        version: u32,
        #[serde(flatten)]
        fields: T,
    }
    serde_json::to_writer_pretty(&mut *out, &Document { version: JSON_VERSION, fields })?;
    writeln!(out)
}

/// Runs `work` under a progress bar, which is drawn only on a terminal.
pub fn with_progress<T>(work: impl FnOnce(&(dyn Fn(Progress) + Sync)) -> T) -> T {
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} {elapsed}").expect("the template is valid");
    let bar = ProgressBar::new(0).with_style(style);
    let outcome = work(&|step| match step {
        Progress::Found(count) => bar.inc_length(count as u64),
        Progress::Done => bar.inc(1),
    });
    bar.finish_and_clear();
    outcome
}

/// The style, if standard output is a terminal that wants colour; otherwise none.
pub fn styled(style: Style) -> Style {
    if anstream::AutoStream::choice(&io::stdout()) == anstream::ColorChoice::Never { Style::new() } else { style }
}

pub fn print_error(error: &Error) {
    print_diagnostic("error", AnsiColor::Red, error);
}

pub fn print_warning(message: impl Display) {
    print_diagnostic("warning", AnsiColor::Yellow, message);
}

fn print_diagnostic(level: &str, colour: AnsiColor, message: impl Display) {
    let style = colour.on_default().bold();
    // With standard error gone there is nowhere left to report to.
    let _ = writeln!(anstream::stderr(), "{style}{level}:{style:#} {}", printable(&message.to_string()));
}
