//! The product's commands, as the library runs them.

use std::io::sink;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use macho_opt::audit::{self, Filter, Snapshot, Subject};
use macho_opt::certificate::Certificate;
use macho_opt::preserve::Source;
use macho_opt::{Input, Result, optimize, preserve, release, resolve, shrink, size, verify};

use crate::case::Command;

/// Where a command's result goes.
const OUTPUT: &str = "output";

fn command<T>(run: impl Fn(&Path, &[u8]) -> Result<T> + Send + Sync + 'static) -> Command {
    Arc::new(move |path, file| run(path, file).is_ok())
}

/// Runs `inner` on an undamaged image, which reads the damaged file by its name.
pub fn on(image: &str, inner: Command) -> Command {
    let (path, file) = (PathBuf::from(image), std::fs::read(image).expect(image));
    Arc::new(move |_, _| inner(&path, &file))
}

pub fn optimize_options(source: Option<Source>) -> optimize::Options {
    optimize::Options { source, resign: true, ..Default::default() }
}

pub fn shrink_options(source: Option<Source>) -> shrink::Options {
    shrink::Options { source, resign: true, outline: true, compact_unwind: true, ..Default::default() }
}

pub fn optimize(source: Option<Source>) -> Command {
    let options = optimize_options(source);
    command(move |_, file| Ok(optimize::optimize(file, &options)?.result.to_vec()))
}

pub fn shrink(source: Option<Source>) -> Command {
    let options = shrink_options(source);
    command(move |_, file| shrink::shrink(file, &options))
}

pub fn shrink_with_dsym() -> Command {
    command(|path, _| {
        let dsym = shrink::Dsym::Rewrite("program.dSYM".into());
        let job =
            shrink::Job { options: shrink_options(None), output: Some(OUTPUT.into()), dsym, ..Default::default() };
        release::shrink_path(path, &job)
    })
}

/// The damaged file is the original.
pub fn verify_before(after: Vec<u8>) -> Command {
    command(move |_, file| verify::verify(file, &after, &Default::default()))
}

/// The damaged file is the result.
pub fn verify_after(before: Vec<u8>) -> Command {
    command(move |_, file| verify::verify(&before, file, &Default::default()))
}

/// The damaged file is the address map.
pub fn verify_by_address_map(before: Vec<u8>, after: Vec<u8>, source: Option<Source>) -> Command {
    command(move |_, file| {
        let certificate = Some(Certificate::parse(file)?);
        verify::verify(&before, &after, &verify::Options { source: source.clone(), certificate, strict: false })
    })
}

/// The damaged file is both the order file and the hot list.
pub fn shrink_by_list(image: Vec<u8>, source: Option<Source>) -> Command {
    command(move |_, file| {
        let list = shrink::SymbolList::parse(file)?;
        shrink::shrink(&image, &shrink::Options { order: list.clone(), hot: list, ..shrink_options(source.clone()) })
    })
}

/// The damaged file is a linker's response file. The arguments are only parsed, and no linker runs.
pub fn parse_link() -> Command {
    command(|path, _| release::StandIn::parse(&[format!("@{}", path.display()).into()], None, None))
}

pub fn audit() -> Command {
    command(|path, _| {
        let input = Input::open(path)?;
        let listing = audit::audit(&input, &Subject::Optimize(optimize_options(None)), &Filter::default())?;
        Ok(listing.write_text(&mut sink())?)
    })
}

pub fn diff(before: &'static str) -> Command {
    command(move |path, _| {
        let before = Input::open(before.as_ref())?;
        Ok(audit::diff(&before, &Input::open(path)?, None)?.write_json(&mut sink())?)
    })
}

pub fn check_snapshot(path: &str) -> Command {
    let current = Snapshot::read(path.as_ref()).unwrap();
    command(move |path, _| Ok(current.changes_from(&Snapshot::read(path)?).len()))
}

/// Whatever the image, the rows of each view must add up to it.
pub fn size() -> Command {
    command(|path, file| {
        let sizes = size::measure(path, &size::Options { no_download: true, ..Default::default() })?;
        for view in size::View::ALL {
            let rows = sizes.table(view, usize::MAX).rows;
            assert_eq!(rows.iter().map(|row| row.size.installed).sum::<u64>(), file.len() as u64);
        }
        Ok(size::Report::new(sizes, None, &Default::default()).write_text(&mut sink(), 120)?)
    })
}

/// A size snapshot that parses must be written back as it was read, and must be fit to compare with.
pub fn check_size_snapshot(image: &str) -> Command {
    let sizes = size::measure(image.as_ref(), &Default::default()).unwrap();
    command(move |_, file| {
        let stored = size::Snapshot::parse(file)?;
        assert_eq!(size::Snapshot::parse(stored.to_text().as_bytes()).unwrap(), stored);
        let gate = size::Gate { budget: Some(1), max_growth: Some(size::Growth::Percent(5.0)) };
        let report = size::Report::new(sizes.clone(), Some(size::Comparison::new(&sizes, &stored, "stored")), &gate);
        Ok(report.write_markdown(&mut sink())?)
    })
}

pub fn preserve(map: String) -> Command {
    command(move |path, _| preserve::preserve(path, map.as_ref(), OUTPUT.as_ref()))
}

pub fn optimize_archive() -> Command {
    let job = release::Job { output: Some(OUTPUT.into()), ..Default::default() };
    command(move |path, _| release::optimize_paths(&[path.into()], &job, &|_| ()))
}

pub fn list(inputs: &[&str]) -> Command {
    let inputs = paths(inputs);
    command(move |_, _| resolve::list(&inputs, &Default::default(), |listing| Ok(listing.write_text(&mut sink())?)))
}

pub fn link(inputs: &[&str], dylib: bool) -> Command {
    let (inputs, options) = (paths(inputs), resolve::Options { dylib, ..Default::default() });
    command(move |_, _| resolve::link(&inputs, OUTPUT.as_ref(), &options))
}

pub fn compare(inputs: &[&str], image: &str) -> Command {
    let (inputs, image, map) = (paths(inputs), PathBuf::from(image), format!("{image}.map"));
    command(move |_, _| resolve::compare(&inputs, &image, map.as_ref()))
}

fn paths(names: &[&str]) -> Vec<PathBuf> {
    names.iter().map(PathBuf::from).collect()
}
