//! Times the library call behind a `macho-opt` command, in this process, for `scripts/bench`.
//!
//! It takes the command's own arguments and prints the median in seconds. Where the library works on
//! bytes, the files are opened once and nothing is written.

use std::ffi::OsString;
use std::io::sink;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::{Duration, Instant};

use clap::Parser;
use macho_opt::audit::{self, Filter, Subject};
use macho_opt::preserve::{self, Source};
use macho_opt::{Input, Result, optimize, release, resolve, shrink, size, verify};

const TIME_PER_CALL: Duration = Duration::from_millis(300);

#[derive(Parser)]
struct Args {
    command: String,
    paths: Vec<PathBuf>,
    #[arg(short)]
    output: Option<PathBuf>,
    #[arg(long)]
    map: Option<PathBuf>,
    #[arg(long)]
    relocs: Option<PathBuf>,
    #[arg(long)]
    against: Option<PathBuf>,
    #[arg(long)]
    entry: Option<String>,
    #[arg(long, default_value = "text")]
    format: String,
    #[arg(long)]
    resign: bool,
    #[arg(long)]
    dead_strip: bool,
    #[arg(long)]
    outline: bool,
    #[arg(long = "for")]
    preset: Option<String>,
    #[arg(long)]
    image_only: bool,
    #[arg(long)]
    no_dsym: bool,
    #[arg(long)]
    no_download: bool,
    #[arg(last = true)]
    link_command: Vec<OsString>,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let images = if args.command == "resolve" { &[][..] } else { &args.paths };
    let images = images.iter().map(|path| Input::open(path)).collect::<Result<Vec<_>>>()?;
    let mut times = Vec::new();
    while times.iter().sum::<Duration>() < TIME_PER_CALL || times.len() < 3 && times[0] < 6 * TIME_PER_CALL {
        let start = Instant::now();
        call(&args, &images)?;
        times.push(start.elapsed());
        // Replacing a file costs more than creating one.
        args.output.iter().filter(|path| path.exists()).try_for_each(std::fs::remove_file)?;
    }
    times.sort();
    println!("{}", times[times.len() / 2].as_secs_f64());
    Ok(())
}

fn call(args: &Args, images: &[Input]) -> Result<()> {
    let &Args { resign, outline, dead_strip, ref paths, .. } = args;
    let source = args.map.clone().map(Source::Map).or(args.relocs.clone().map(Source::Sidecar));
    let options = optimize::Options { source: source.clone(), resign, ..Default::default() };
    match (&*args.command, images, &args.map, &args.output) {
        ("optimize", [image], ..) => optimize::optimize(image, &options).map(drop),
        ("shrink", [image], ..) => {
            let preset = match args.preset.as_deref() {
                Some("download") => shrink::Preset::Download,
                Some("disk") => shrink::Preset::Disk,
                _ => shrink::Preset::Plain,
            };
            shrink::shrink(image, &shrink::Options { source, preset, outline, resign, ..Default::default() }).map(drop)
        }
        ("verify", [before, after], ..) => verify::verify(before, after, &Default::default()).map(drop),
        ("diff", [before, after], ..) => Ok(audit::diff(before, after, None)?.write_text(&mut sink())?),
        ("audit", [image], ..) => {
            let listing = audit::audit(image, &Subject::Optimize(options), &Filter::default())?;
            Ok(match &*args.format {
                "json" => listing.write_json(&mut sink()),
                "html" => listing.write_html(&mut sink()),
                _ => listing.write_text(&mut sink()),
            }?)
        }
        ("size", [image], ..) => {
            let options = size::Options { source, no_download: args.no_download, ..Default::default() };
            let report = size::Report::new(size::measure(image.path(), &options)?, None, &Default::default());
            Ok(report.write_text(&mut sink(), 120)?)
        }
        ("preserve", [image], Some(map), Some(output)) => preserve::preserve(image.path(), map, output).map(drop),
        ("link", ..) => {
            let link = release::Link::run(&args.link_command, Stdio::null())?;
            link.optimize(&options, |cause| panic!("{cause}")).entries.remove(0).outcome.map(drop)
        }
        ("resolve", _, Some(map), None) => {
            resolve::compare(paths, args.against.as_ref().expect("--map goes with --against"), map).map(drop)
        }
        ("resolve", .., Some(output)) => {
            let options = resolve::Options { entry: args.entry.clone(), dead_strip, ..Default::default() };
            resolve::link(paths, output, &options).map(drop)
        }
        ("resolve", ..) => resolve::list(paths, &Default::default(), |listing| Ok(listing.write_text(&mut sink())?)),
        (command, ..) => panic!("no call is known for `{command}` with these arguments"),
    }
}
