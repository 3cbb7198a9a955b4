//! What `shrink` and stripping would save, found by running them in memory.

use std::path::Path;

use foldhash::HashMap;
use serde::Serialize;

use super::model::{File, Size, Sizes};
use super::sentence::Sentence;
use crate::error::{Error, Result};
use crate::preserve::Source;
use crate::read::signature::Signature;
use crate::read::{Image, Symbols};
use crate::release::{self, Sources};
use crate::shrink::{self, Preset, Stripping, arm64_slice, deflated_size};
use crate::sign::Fresh;

/// One way to a smaller file.
struct Recipe {
    preset: Option<Preset>,
    stripping: Stripping,
    name: &'static str,
    cost: &'static str,
}

const RECIPES: [Recipe; 7] = {
    use Preset::{Disk, Download, Plain};
    use Stripping::{DebugMap, Locals};
    const fn recipe(preset: Option<Preset>, stripping: Stripping, name: &'static str, cost: &'static str) -> Recipe {
        Recipe { preset, stripping, name, cost }
    }
    [
        recipe(None, DebugMap, "strip -S", "a debugger needs the dSYM"),
        recipe(None, Locals, "strip -x", "backtraces need the dSYM for their names"),
        recipe(Some(Plain), DebugMap, "shrink", "a new UUID, and a dSYM rewritten to match"),
        recipe(
            Some(Download),
            DebugMap,
            "shrink --for download",
            "also a new order, and less exact unwinding in profilers",
        ),
        recipe(Some(Disk), DebugMap, "shrink --for disk", "also more branches, and less exact unwinding in profilers"),
        recipe(Some(Download), Locals, "shrink --for download --strip", "those of --for download and of strip -x"),
        recipe(Some(Disk), Locals, "shrink --for disk --strip", "those of --for disk and of strip -x"),
    ]
};

/// The ways in which the release could be made smaller.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Savings {
    pub trials: Vec<Trial>,
    /// What only a change to the build can save, largest first.
    pub advice: Vec<Advice>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Trial {
    pub name: &'static str,
    /// The total size after the recipe is applied.
    #[serde(flatten)]
    pub size: Size,
    pub cost: &'static str,
    pub command: String,
}

#[derive(Clone, Debug, Serialize)]
pub struct Advice {
    pub kind: &'static str,
    /// The installed bytes at stake.
    pub bytes: u64,
    pub message: Sentence,
}

/// What the recipes make of one image.
pub struct Outcomes {
    before: Size,
    /// `None` where a recipe does not apply.
    after: [Option<Size>; RECIPES.len()],
    has_debug_map: bool,
    has_identity: bool,
    pub notes: Vec<Sentence>,
}

impl Outcomes {
    /// Tries each recipe, and credits the owners in `file` with what a plain `shrink` takes from them.
    pub fn of(data: &[u8], file: &mut File, sources: &Sources, has_download: bool) -> Result<Self> {
        let (before, after) = (file.size(), [None; RECIPES.len()]);
        let mut outcomes = Self { before, after, has_debug_map: false, has_identity: false, notes: Vec::new() };
        let image = match arm64_slice(data) {
            Ok((_, image)) => image,
            Err(error) => return outcomes.decline(file, error),
        };
        outcomes.has_debug_map = Symbols::parse(&image)?.iter().any(|symbol| symbol.is_stab());
        outcomes.has_identity = has_identity(&image)?;
        // An archive may compress the file better or worse than we do, so our sizes are scaled by that ratio.
        let deflated = if has_download { deflated_size(data) } else { 0 };
        let size_of = |bytes: &[u8]| Size {
            installed: bytes.len() as u64,
            download: match deflated {
                0 => 0,
                _ => (u128::from(deflated_size(bytes)) * u128::from(before.download) / u128::from(deflated)) as u64,
            },
        };
        for preset in [None, Some(Preset::Plain), Some(Preset::Download), Some(Preset::Disk)] {
            let shrink = |preset| {
                let source = sources.require(data)?;
                shrink::shrink(data, &shrink::Options { source, preset, resign: true, ..Default::default() })
            };
            let shrunk = match preset.map(shrink).transpose() {
                Ok(shrunk) => shrunk,
                Err(error) => return outcomes.decline(file, error),
            };
            if let (Some(Preset::Plain), Some(shrunk)) = (preset, &shrunk) {
                file.credit(shrunk.report.functions.iter().map(|function| (function.address, function.size.saved())));
            }
            for (recipe, after) in RECIPES.iter().zip(&mut outcomes.after).filter(|(row, _)| row.preset == preset) {
                // `shrink` keeps its input unless it saves a page, reorders or strips.
                let is_kept =
                    |shrunk: &&shrink::Shrunk| shrunk.report.is_gain() || recipe.stripping == Stripping::Locals;
                let bytes = shrunk.as_ref().filter(is_kept).map_or(data, |shrunk| &shrunk.bytes);
                match shrink::stripped(bytes, recipe.stripping) {
                    Ok(bytes) => *after = Some(size_of(&bytes)),
                    Err(error) => return outcomes.decline(file, error),
                }
            }
        }
        Ok(outcomes)
    }

    /// Turns a refusal into a note of the report. Any other error, such as a stale map, is returned for the
    /// user to mend.
    fn decline(mut self, file: &File, error: Error) -> Result<Self> {
        if error.refusal().is_none() {
            return Err(error);
        }
        let note = Sentence::default().quote("shrink").words(" declines ").quote(&file.name);
        self.notes.push(note.words(": ").quote(error.to_string()));
        Ok(self)
    }
}

fn has_identity(image: &Image<'_>) -> Result<bool> {
    Ok(Signature::read(image)?.is_some_and(|signature| Fresh::replacing(&signature, false).is_err()))
}

/// The total under each recipe that applies to some image of `path`. Any caveats go to the notes of `sizes`.
pub fn trials(sizes: &mut Sizes, images: &[Outcomes], path: &Path, source: Option<&Source>) -> Vec<Trial> {
    let is_archive = sizes.holds_files && !path.is_dir();
    let has_debug_map = images.iter().any(|image| image.has_debug_map);
    let (mut trials, mut is_estimate) = (Vec::new(), false);
    for (index, recipe) in RECIPES.iter().enumerate() {
        let mut changed = images.iter().filter_map(|image| Some((image.before, image.after[index]?))).peekable();
        let is_pointless = recipe.preset.is_none() && recipe.stripping == Stripping::DebugMap && !has_debug_map;
        if is_pointless || changed.peek().is_none() {
            continue;
        }
        let summed = changed.fold(sizes.total(), |size, (before, after)| size - before + after);
        let repacked = recipe.preset.filter(|_| is_archive).map(|preset| repack(sizes, path, source, preset, recipe));
        is_estimate |= matches!(repacked, Some(None));

        let strip =
            |flag| format!("strip {flag} {}", if sizes.holds_files { "IMAGE...".into() } else { shell_word(path) });
        let shrink = shrink_command(recipe, path, source, images.iter().any(|image| image.has_identity));
        let command = match (recipe.preset, recipe.stripping) {
            (None, Stripping::DebugMap) => strip("-S"),
            (None, Stripping::Locals) => strip("-x"),
            (Some(_), Stripping::DebugMap) if has_debug_map && !is_archive => format!("{shrink} && {}", strip("-S")),
            (Some(_), _) => shrink,
        };
        trials.push(Trial {
            name: recipe.name,
            size: repacked.flatten().unwrap_or(summed),
            cost: recipe.cost,
            command,
        });
    }
    if source.is_none() && images.iter().any(|image| image.after.last().is_some_and(Option::is_some)) {
        let promise =
            " is your promise that only C, C++ and Rust compilers made the code. A map or a sidecar needs none.";
        sizes.notes.push(Sentence::default().quote("--image-only").words(promise));
    }
    if is_estimate {
        let caveat =
            " refuses this archive as it is, so the sizes are of its images shrunk before it is signed and packed.";
        sizes.notes.push(Sentence::default().quote("shrink").words(caveat));
    }
    trials
}

/// `shrink` packs an archive harder than most tools, and leaves alone an image that would make it grow. So only
/// a dry run on the whole gives the real sizes. `None` if that run is refused, as for a signed `.ipa`.
fn repack(sizes: &Sizes, archive: &Path, source: Option<&Source>, preset: Preset, recipe: &Recipe) -> Option<Size> {
    let strip = recipe.stripping == Stripping::Locals;
    let options = shrink::Options { source: source.cloned(), preset, strip, resign: true, ..Default::default() };
    let job = shrink::Job { options, dsym: shrink::Dsym::Discard, dry_run: true, ..Default::default() };
    let summary = release::shrink_paths(&[archive.into()], &job, &[], &|_| ()).ok()?;
    let changed = summary.entries.iter().filter(|entry| entry.changed);
    let changed: HashMap<_, _> = changed.map(|entry| (entry.member.as_deref(), entry.installed.after)).collect();
    let installed = |file: &File| changed.get(&Some(&*file.name)).copied().unwrap_or_else(|| file.size().installed);
    let download = summary.archives.first()?.size.after;
    Some(Size {
        installed: sizes.files.iter().map(installed).sum(),
        download: if sizes.has_download { download } else { 0 },
    })
}

fn shrink_command(recipe: &Recipe, path: &Path, source: Option<&Source>, resign: bool) -> String {
    let source = match source {
        Some(Source::Map(map)) => format!("--map {}", shell_word(map)),
        Some(Source::Sidecar(sidecar)) => format!("--relocs {}", shell_word(sidecar)),
        None => "--image-only".into(),
    };
    format!("macho-opt {} {} {source}{}", recipe.name, shell_word(path), if resign { " --resign" } else { "" })
}

/// A path as one word of a shell command, which no program will take for an option.
fn shell_word(path: &Path) -> String {
    let text = path.to_string_lossy();
    let text = if text.starts_with('-') { format!("./{text}") } else { text.into_owned() };
    let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+,-./:@_".contains(&byte));
    if is_plain { text } else { format!("'{}'", text.replace('\'', r"'\''")) }
}
