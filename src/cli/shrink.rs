//! `macho-opt shrink`.

use std::io::{self, Write};
use std::num::ParseIntError;
use std::path::PathBuf;
use std::process::ExitCode;

use macho_opt::optimize::Exclusion;
use macho_opt::shrink::{Change, Dropped, Dsym, Job, Options, Outcome, Preset, Report, SymbolList};
use macho_opt::{Result, printable, release};

use super::many::Skip;
use super::targets::Targets;
use super::{shrink_summary, summary, terminal};

/// How many rigid functions are named for each reason.
const EXAMPLES: usize = 3;
/// The fewest bytes of local symbols for which `--strip` is suggested. Even a stripped image has a few.
const WORTH_STRIPPING: u64 = 1024;

/// Make images smaller, by deleting code and moving everything that refers to it
///
/// It deletes the instructions that `optimize` removes, and folds equal functions and constants. Addresses change,
/// so the result has a new UUID: its dSYM is found and rewritten to match, and so is its debug map.
#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("source").required(true))]
pub struct Args {
    /// Images, wheels and .ipa files, or folders, bundles and Xcode archives to search for them
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    #[command(flatten)]
    targets: Targets,
    /// Promise that the image is C, C++ or Rust, with no relative vtables and only ordinary assembly
    #[arg(long, group = "source")]
    image_only: bool,
    /// Write the result here, even if no page is saved, instead of replacing the input
    #[arg(short, long, value_name = "OUT")]
    output: Option<PathBuf>,
    /// Rewrite this dSYM, instead of looking for it: in place, or with --output as OUT.dSYM; for several
    /// images, a folder of dSYMs
    #[arg(long, value_name = "PATH")]
    dsym: Option<PathBuf>,
    /// The program that makes a dSYM, if the image has a debug map and none yet
    #[arg(long, value_name = "PROGRAM", default_value = "dsymutil", conflicts_with_all = ["dsym", "no_dsym"])]
    dsymutil: PathBuf,
    /// Shrink even though a dSYM or a debug map will no longer match
    #[arg(long, conflicts_with = "dsym")]
    no_dsym: bool,
    /// Write where each address went, for `verify` and for translating old profiles; for one image
    #[arg(long, value_name = "FILE")]
    address_map: Option<PathBuf>,
    #[command(flatten)]
    passes: Passes,
    /// Hold a function or a range of hexadecimal addresses rigid; may be repeated
    #[arg(long, value_name = "SYMBOL|START-END")]
    exclude: Vec<Exclusion>,
    #[command(flatten)]
    skip: Skip,
    /// Measure the compressed size even of a file over 1 MiB
    #[arg(long)]
    compressed_size: bool,
    /// Replace a signature made with an identity by an ad-hoc one, instead of refusing the image
    #[arg(long)]
    resign: bool,
    /// Report what would change, and write nothing
    #[arg(long)]
    dry_run: bool,
    /// Print the report as JSON, with an entry for each function
    #[arg(long)]
    pub json: bool,
}

/// The choice of passes.
#[derive(clap::Args, Default)]
pub struct Passes {
    /// What to make smallest; by default, only what executes nothing more on a path that does not throw, panic or trap
    #[arg(long = "for", value_name = "GOAL")]
    goal: Option<Goal>,
    /// Delete no instruction
    #[arg(long)]
    no_delete: bool,
    /// Keep equal functions apart, and equal constants
    #[arg(long)]
    no_fold: bool,
    /// Keep equal constants apart
    #[arg(long)]
    no_fold_constants: bool,
    /// Put the functions of this linker's order file first, in its order
    #[arg(long, value_name = "FILE")]
    order_file: Option<PathBuf>,
    /// Put similar functions side by side, so that the file compresses better
    #[arg(long, overrides_with = "no_compress_order")]
    compress_order: bool,
    /// Keep the order of the functions, even with --for download
    #[arg(long)]
    no_compress_order: bool,
    /// Keep this many bytes free after the load commands, if the image has them; decimal, or hexadecimal with 0x
    #[arg(long, value_name = "BYTES", value_parser = parse_bytes)]
    headerpad: Option<u64>,
    /// Replace FDEs by compact encodings; profilers lose exact unwinding in prologues and epilogues
    #[arg(long, overrides_with = "no_compact_unwind")]
    compact_unwind: bool,
    /// Keep the FDEs, even with --for
    #[arg(long)]
    no_compact_unwind: bool,
    /// Keep one copy of each repeated sequence of instructions, in hot code too; more branches are executed
    #[arg(long, overrides_with = "no_outline")]
    outline: bool,
    /// Outline nothing, not even from landing pads and the ways to a panic
    #[arg(long)]
    no_outline: bool,
    /// Do not outline from these functions: one symbol a line, or a linker's order file
    #[arg(long, value_name = "FILE")]
    hot: Option<PathBuf>,
    /// Drop the debug map and the local symbols, as `strip -x` does; the dSYM keeps their names
    #[arg(long)]
    strip: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Goal {
    /// The deflated file
    Download,
    /// The file, at the cost of more branches
    Disk,
}

impl Passes {
    pub fn options(self) -> Result<Options> {
        let read =
            |path: Option<PathBuf>| path.as_deref().map(SymbolList::read).transpose().map(Option::unwrap_or_default);
        Ok(Options {
            preset: match self.goal {
                None => Preset::Plain,
                Some(Goal::Download) => Preset::Download,
                Some(Goal::Disk) => Preset::Disk,
            },
            no_delete: self.no_delete,
            no_fold: self.no_fold,
            no_fold_constants: self.no_fold_constants,
            order: read(self.order_file)?,
            compress_order: self.compress_order,
            no_compress_order: self.no_compress_order,
            header_pad: self.headerpad.unwrap_or(0),
            compact_unwind: self.compact_unwind,
            no_compact_unwind: self.no_compact_unwind,
            outline: self.outline,
            no_outline: self.no_outline,
            hot: read(self.hot)?,
            strip: self.strip,
            ..Options::default()
        })
    }
}

fn parse_bytes(text: &str) -> std::result::Result<u64, ParseIntError> {
    text.strip_prefix("0x").map_or_else(|| text.parse::<u32>(), |digits| u32::from_str_radix(digits, 16)).map(u64::from)
}

pub fn run(args: Args) -> Result<ExitCode> {
    let Args { paths, targets, output, dsym, no_dsym, passes, compressed_size, resign, dry_run, json, .. } = args;
    let source = targets.source();
    let options = Options { source, exclude: args.exclude, resign, compressed_size, ..passes.options()? };
    let dsym = dsym.map_or(if no_dsym { Dsym::Discard } else { Dsym::Find { dsymutil: args.dsymutil } }, Dsym::Rewrite);
    let (job, skip) = (Job { options, output, dsym, address_map: args.address_map, dry_run }, args.skip.globs);
    if let ([image], []) = (&paths[..], &skip[..])
        && !release::holds_images(image)
    {
        let outcome = release::shrink_path(image, &job)?;
        if json { terminal::print_json(&outcome) } else { terminal::print(|out| write(out, &outcome, dry_run)) }?;
        return Ok(ExitCode::SUCCESS);
    }
    let summary = terminal::with_progress(|progress| release::shrink_paths(&paths, &job, &skip, progress))?;
    let status = summary::print_errors(&summary);
    if json { terminal::print_json(&summary) } else { terminal::print(|out| shrink_summary::write(out, &summary)) }?;
    Ok(status)
}

pub fn write(out: &mut dyn Write, outcome: &Outcome, dry_run: bool) -> io::Result<()> {
    let report = &outcome.report;
    write_sizes(out, report)?;
    write_passes(out, report)?;
    write_rigid(out, report)?;
    writeln!(out)?;
    if let [first, ..] = &report.unknown_hot_names[..] {
        let count = report.unknown_hot_names.len();
        writeln!(out, "Hot names that the image lacks: {count}, such as {}.", printable(first))?;
    }
    if let [first, ..] = &report.unknown_ordered_names[..] {
        let count = report.unknown_ordered_names.len();
        writeln!(out, "Names in the order file that the image lacks: {count}, such as {}.", printable(first))?;
    }
    if report.stripped > 0 {
        writeln!(out, "Symbols stripped: {}.", report.stripped)?;
    }
    write_dropped(out, &report.dropped)?;
    match report.pages_saved {
        0 => writeln!(out, "No page of 16 KiB is saved.")?,
        1 => writeln!(out, "1 page of 16 KiB is saved.")?,
        pages => writeln!(out, "{pages} pages of 16 KiB are saved.")?,
    }
    write_next_steps(out, report)?;
    match &outcome.written[..] {
        [] if dry_run => writeln!(out, "Dry run: nothing was written."),
        [] => writeln!(out, "The input was kept."),
        written => written.iter().try_for_each(|path| writeln!(out, "Wrote {}", printable(path))),
    }
}

/// Suggests other presets. The percentages are those measured on the programs in `docs/shrink.md`.
fn write_next_steps(out: &mut dyn Write, report: &Report) -> io::Result<()> {
    if report.preset != Preset::Plain {
        return Ok(());
    }
    write!(
        out,
        "On other programs, --for disk saves 1-30% more of the code, and --for download 0-15% more of the download"
    )?;
    match report.local_symbols {
        bytes @ WORTH_STRIPPING.. => writeln!(out, "; here, --strip would save about {bytes} bytes."),
        _ => writeln!(out, "."),
    }
}

pub fn write_dropped(out: &mut dyn Write, dropped: &[Dropped]) -> io::Result<()> {
    dropped.iter().try_for_each(|one| writeln!(out, "Not done: {}: {}.", one.pass, printable(&one.cause)))
}

fn write_sizes(out: &mut dyn Write, report: &Report) -> io::Result<()> {
    writeln!(out, "{:<26}{:>12}{:>12}{:>12}", "Bytes", "before", "after", "saved")?;
    let file = if report.shipped == report.file { "file" } else { "file, less its debug map" };
    let totals = [(file, Some(report.shipped)), ("file, deflated", report.compressed), ("code", Some(report.code))];
    let slack = (report.slack.saved() != 0).then_some(("unused, between sections", Some(report.slack)));
    let sections = report.sections.iter().map(|(name, &change)| (name.as_str(), Some(change)));
    for (name, change) in totals.into_iter().chain(sections).chain(slack) {
        let Some(change @ Change { before, after }) = change else {
            writeln!(out, "  {name:<24}  not measured without --compressed-size")?;
            continue;
        };
        writeln!(out, "  {name:<24}{before:>12}{after:>12}{:>12}{}", change.saved(), share(change.saved(), before))?;
    }
    Ok(())
}

fn write_passes(out: &mut dyn Write, report: &Report) -> io::Result<()> {
    let Report { saved, folded, thunks, jump_tables, bodies, converted_fdes, .. } = report;
    writeln!(out, "\nCode saved by pass")?;
    let rows = [
        ("delete", saved.delete, format!("  jump tables rewritten: {jump_tables}")),
        ("fold", saved.fold, format!("  functions: {folded}, thunks: {thunks}")),
        ("outline", saved.outline, format!("  bodies: {bodies}")),
        ("padding", report.padding_saved, String::new()),
    ];
    for (name, bytes, detail) in rows.into_iter().filter(|row| row.0 == "delete" || row.1 != 0) {
        writeln!(out, "  {name:<24}{bytes:>12}{}{detail}", share(bytes, report.code.before))?;
    }
    if report.folded_constants > 0 {
        writeln!(out, "Constants folded: {}, which saves {} bytes", report.folded_constants, report.constants_saved)?;
    }
    if report.reordered {
        writeln!(out, "Functions were reordered")?;
    }
    if *converted_fdes > 0 {
        writeln!(out, "FDEs replaced by compact encodings: {converted_fdes}")?;
    }
    Ok(())
}

fn write_rigid(out: &mut dyn Write, report: &Report) -> io::Result<()> {
    if !report.rigid.is_empty() {
        writeln!(out, "\nHeld rigid")?;
    }
    for (&reason, held) in &report.rigid {
        writeln!(out, "  {} bytes in {}: {}", held.bytes, held.pieces, reason.explanation())?;
        let mut functions: Vec<_> = report.functions.iter().filter(|function| function.rigid == Some(reason)).collect();
        functions.sort_by_key(|function| std::cmp::Reverse(function.size.before));
        for function in functions.into_iter().take(EXAMPLES) {
            let name = function.name.clone().unwrap_or_else(|| function.address.to_string());
            writeln!(out, "    {:>10}  {}", function.size.before, printable(&name))?;
        }
    }
    Ok(())
}

pub fn share(part: i64, whole: u64) -> String {
    format!("{:>8.2}%", 100.0 * part as f64 / whole.max(1) as f64)
}
