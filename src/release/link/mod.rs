//! Runs a link so that its output can be optimised or shrunk from a map, while the objects still exist.

mod command;
mod jobs;
mod lto;
mod response;
mod shrink;
mod stand_in;

use std::ffi::{OsStr, OsString};
use std::fs;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};

use tempfile::TempDir;

use self::command::LinkCommand;
pub use self::stand_in::{StandIn, implied_link_command};
use super::file_kind::is_image_file;
use super::optimize::{Job, optimize_image};
use super::summary::{Entry, Summary};
use crate::error::{Context, Error, ErrorKind, Result, bail, error};
use crate::optimize::{self, Options, Skip};
use crate::preserve::Source;
use crate::read::fat;
use crate::read::input::Input;

/// A link that has run. Its map and the objects that were kept for it last until this is dropped.
pub struct Link {
    /// How the command ended.
    pub status: ExitStatus,
    /// The output, if the link succeeded and wrote an arm64 Mach-O image.
    pub image: Option<PathBuf>,
    /// The image's link map, if there is one whose objects still exist.
    pub map: Option<PathBuf>,
    parsed: LinkCommand,
    extras: Extras,
}

/// The files that the link writes only because we asked for them.
#[derive(Default)]
struct Extras {
    folder: Option<TempDir>,
    /// The objects of link-time optimisation: one file, or a folder under ThinLTO.
    lto_objects: Option<PathBuf>,
}

impl Link {
    /// Runs a linker or compiler driver. Its standard output goes to `stdout`; it inherits the rest.
    pub fn run(words: &[OsString], stdout: Stdio) -> Result<Self> {
        let mut link = Self::new(words)?;
        let mut command = command_of(words);
        let wants_map = link.parsed.can_be_mapped() && !link.parsed.compiles();
        link.map = wants_map.then(|| link.request_map(None, &mut command)).transpose()?;
        link.execute(|| status_of(command.stdout(stdout)))?;
        link.map.take_if(|map| !is_complete(map));
        Ok(link)
    }

    /// As [`Link::run`], but tries harder to get a map, which shrinking needs.
    ///
    /// If a driver also compiles, or links several architectures, its jobs are run one by one. The link is
    /// run a second time if only its output shows that it was for Apple, or to get the objects of link-time
    /// optimisation.
    pub fn run_for_shrinking(words: &[OsString], stdout: impl Fn() -> Stdio) -> Result<Self> {
        let mut link = Self::new(words)?;
        if !link.parsed.can_be_mapped() {
            link.execute(|| status_of(command_of(words).stdout(stdout())))?;
            if link.image.is_none() || !link.parsed.takes_map_flag() || link.passed_through()?.is_some() {
                return Ok(link);
            }
        }
        let (first_image, mut jobs) = (link.image.clone(), link.jobs_with_map(words)?);
        link.execute(|| {
            let mut statuses = jobs.iter_mut().map(|job| status_of(job.stdout(stdout())));
            statuses.find(|status| !status.as_ref().is_ok_and(ExitStatus::success)).unwrap_or(Ok(ExitStatus::default()))
        })?;
        if let Some(image) = first_image.filter(|_| !link.status.success()) {
            return Err(no_map("the linker fails when it is asked for one")).in_file(&image);
        }
        if let Some(map) = link.map.clone().filter(|map| link.image.is_some() && map.is_file() && !is_complete(map)) {
            link.map = link.recover_lto_objects(&map, &jobs)?;
        }
        link.map.take_if(|map| !is_complete(map));
        Ok(link)
    }

    /// Optimises the output in place. The link's own map replaces `options.source`.
    ///
    /// A map that cannot be used does not fail the build, since the image alone is enough for every rewrite
    /// that can be proved. `warn` is told the cause. A bundle's old seal is ignored, as the link has
    /// already broken it.
    pub fn optimize(&self, options: &Options, warn: impl Fn(Error)) -> Summary {
        let optimize = |image: &Path| {
            let input = Input::open(image)?;
            let attempt = |source| {
                optimize_image(&input, &Job { options: Options { source, ..options.clone() }, ..Job::default() })
            };
            match attempt(self.map.clone().map(Source::Map)) {
                Err(cause) if self.map.is_some() && cause.kind() != ErrorKind::Verification => {
                    attempt(None).inspect(|_| warn(cause))
                }
                outcome => outcome,
            }
        };
        let entry = self.image.iter().map(|image| optimize(image).unwrap_or_else(|error| Entry::failed(image, error)));
        Summary { entries: Vec::from_iter(entry), ..Summary::default() }
    }

    /// Why neither `optimize` nor `shrink` can change the output. `None` if they can, or if there is no image.
    pub fn passed_through(&self) -> Result<Option<Skip>> {
        let Some(image) = &self.image else { return Ok(None) };
        let (input, mut cause) = (Input::open(image)?, None);
        for slice in fat::slices(&input).in_file(image)? {
            match optimize::open(slice).in_file(image)? {
                Ok(_) => return Ok(None),
                Err(Skip::OtherArchitecture) => {}
                Err(skip) => cause = Some(skip),
            }
        }
        Ok(cause)
    }

    /// The map, or an error that says why there is none and what to do about it.
    fn require_map(&self) -> Result<&Path> {
        let cause = if !self.parsed.takes_map_flag() {
            "zig's linker writes none"
        } else if self.parsed.compiles() {
            "the driver deletes the objects that it compiles; compile with -c, and link in a second command"
        } else {
            "the linker wrote none, or none whose objects are kept; see that it gets -map and -object_path_lto"
        };
        self.map.as_deref().ok_or_else(|| no_map(cause))
    }

    fn new(words: &[OsString]) -> Result<Self> {
        let Some((program, arguments)) = words.split_first() else { bail!(Refused, "the link command is empty") };
        let parsed = LinkCommand::parse(program, arguments)?;
        Ok(Self { status: ExitStatus::default(), image: None, map: None, parsed, extras: Extras::default() })
    }

    /// Calls `link`, which runs the command, and records its status and its output.
    fn execute(&mut self, link: impl FnOnce() -> Result<ExitStatus>) -> Result<()> {
        // A command such as `cc --version` succeeds without linking. An old output must not then be taken for new.
        let output = self.parsed.output();
        let stamp = || fs::metadata(&output).map(|file| (file.ino(), file.ctime(), file.ctime_nsec())).ok();
        let before = stamp();
        self.status = link()?;
        let linked = self.status.success() && stamp() != before && output.is_file() && is_image_file(&output)?;
        self.image = linked.then_some(output);
        // If the command asks for a map of its own, each architecture's link overwrites it. So when arm64
        // is linked last, the user expects to find the arm64 map there.
        if let (Some(map), Some(own)) = (&self.map, self.parsed.value_of("-map").map(Path::new))
            && (map != own && map.is_file() && self.parsed.links_arm64_last())
        {
            fs::copy(map, own).in_file(own)?;
        }
        Ok(())
    }

    /// The command, or the jobs that it stands for, with the flags that make the arm64 link write `self.map`.
    fn jobs_with_map(&mut self, words: &[OsString]) -> Result<Vec<Command>> {
        let mut command = command_of(words);
        if self.parsed.compiles() || self.parsed.is_universal() {
            let listed = jobs::list(command_of(words), self.extras.folder()?).context(|| cannot_run(&command))?;
            let mut jobs: Vec<_> = listed.jobs.iter().map(|job| command_of(job)).collect();
            for (job, words) in jobs.iter_mut().zip(&listed.jobs) {
                let parsed = LinkCommand::parse(&words[0], &words[1..])?;
                if parsed.is_linker() && parsed.can_be_mapped() {
                    self.map = Some(self.request_map(Some(&parsed), job)?);
                }
            }
            if self.map.is_some() {
                io::stderr().write_all(&listed.warnings)?;
                return Ok(jobs);
            }
        }
        if !self.parsed.compiles() {
            self.map = Some(self.request_map(None, &mut command)?);
        }
        Ok(vec![command])
    }

    /// Adds the flags that are needed for a map, and returns where the map will be. `job` is the linker's
    /// own command, if the driver's jobs are run one by one.
    fn request_map(&mut self, job: Option<&LinkCommand>, command: &mut Command) -> Result<PathBuf> {
        let (parsed, extras) = (job.unwrap_or(&self.parsed), &mut self.extras);
        if parsed.applies_hints() {
            // The linker would trust every hint, and its mistakes could not be taken back.
            forward(parsed, command, &["-ignore_optimization_hints".as_ref()]);
        }
        let output = self.parsed.output();
        let wants_objects = parsed.value_of("-object_path_lto").is_none() && parsed.can_keep_lto_objects();
        if wants_objects && output.metadata().map_or(true, |file| file.is_file()) {
            // The image's debug map records this name, so a random name would make builds differ.
            let lto_objects = extras.lto_objects.insert(output.with_added_extension("macho-opt-lto"));
            forward(parsed, command, &["-object_path_lto".as_ref(), lto_objects.as_ref()]);
        }
        if let Some(own) = parsed.value_of("-map").filter(|_| !self.parsed.is_universal()) {
            return Ok(own.into());
        }
        let map = extras.folder()?.join("link.map");
        forward(parsed, command, &["-map".as_ref(), map.as_ref()]);
        Ok(map)
    }

    /// Repeats the job that wrote `map`, this time keeping the objects of link-time optimisation. Returns a
    /// copy of `map` that names those objects.
    fn recover_lto_objects(&mut self, map: &Path, jobs: &[Command]) -> Result<Option<PathBuf>> {
        let names_map = |word: &OsStr| word.as_bytes().ends_with(map.as_os_str().as_bytes());
        let job = jobs.iter().find(|job| job.get_args().any(names_map)).unwrap_or(&jobs[0]);
        let arguments: Vec<_> = job.get_args().map(OsStr::to_owned).collect();
        let (parsed, folder) = (LinkCommand::parse(job.get_program(), &arguments)?, self.extras.folder()?);
        let mut second = Command::new(job.get_program());
        second.args(arguments).arg("-o").arg(folder.join("second")).stdin(Stdio::null());
        let dependencies = parsed.value_of("-dependency_info").map(|_| "-dependency_info");
        for option in ["-map", "-object_path_lto"].into_iter().chain(dependencies) {
            forward(&parsed, &mut second, &[option.as_ref(), folder.join(format!("second{option}")).as_ref()]);
        }
        // The second link's diagnostics would only repeat those of the first.
        if !status_of(second.stdout(Stdio::null()).stderr(Stdio::null()))?.success() {
            return Ok(None);
        }
        let named = lto::with_objects_of(&Input::open(map)?, &Input::open(&folder.join("second-map"))?);
        let copy = folder.join("named.map");
        named.map(|text| fs::write(&copy, text).in_file(&copy).map(|()| copy.clone())).transpose()
    }
}

impl Extras {
    fn folder(&mut self) -> Result<&Path> {
        let made = self.folder.take().map_or_else(|| TempDir::with_prefix("macho-opt-"), Ok);
        Ok(self.folder.insert(made.context(|| "cannot make a folder for the link map")?).path())
    }
}

impl Drop for Extras {
    fn drop(&mut self) {
        if let Some(path) = &self.lto_objects {
            // The path exists only if the link did link-time optimisation.
            let _ = fs::remove_file(path).or_else(|_| fs::remove_dir_all(path));
        }
    }
}

fn no_map(cause: &str) -> Error {
    let remedy = "To do without, link without --shrink and run `macho-opt shrink --image-only` on the result";
    error!(Refused(NeedsObjects), "shrinking needs a link map, and {cause}. {remedy}")
}

fn command_of(words: &[OsString]) -> Command {
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]);
    command
}

fn status_of(command: &mut Command) -> Result<ExitStatus> {
    command.status().context(|| cannot_run(command))
}

fn cannot_run(command: &Command) -> String {
    format!("cannot run {}", command.get_program().display())
}

/// Whether a map exists, and names no LTO object that was not kept.
fn is_complete(map: &Path) -> bool {
    Input::open(map).is_ok_and(|text| !lto::lacks_objects(&text))
}

/// Adds arguments for the arm64 linker, forwarding them through the driver if there is one.
fn forward(parsed: &LinkCommand, command: &mut Command, words: &[&OsStr]) {
    if parsed.is_linker() {
        command.args(words);
    } else if !parsed.is_universal() {
        command.args(words.iter().flat_map(|&word| ["-Xlinker".as_ref(), word]));
    } else if !words.iter().any(|word| word.as_bytes().contains(&b',')) {
        command.arg("-Xarch_arm64").arg([&["-Wl".as_ref()], words].concat().join(OsStr::new(",")));
    }
}
