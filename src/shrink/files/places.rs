//! Where an image's debugging information is kept.
//!
//! It lies beside the image, unless that is in a bundle. Whatever is in a bundle gets signed and
//! shipped, so the information then lies beside the outermost one.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::{env, fs};

use crate::error::{Context, Result};

/// The extensions of bundles that may hold their files directly, as on iOS.
const FLAT_BUNDLES: [&str; 9] =
    ["app", "appex", "bundle", "dext", "framework", "kext", "systemextension", "xctest", "xpc"];
/// The folders in which such bundles keep other code.
const CODE_FOLDERS: [&str; 8] =
    ["AppClips", "Extensions", "Frameworks", "Helpers", "PlugIns", "SystemExtensions", "Watch", "XPCServices"];
/// The extensions of bundles that hold a folder for each platform, with images of the same names.
const SLICED_BUNDLES: [&str; 2] = ["artifactbundle", "xcframework"];
/// Xcode copies all that is in this folder into an archive, which must hold nothing but the app.
const INSTALL_ROOT: &str = "InstallationBuildProductsLocation";
const DSYMS_FOLDER: &str = "dSYMs";
/// The extension of the debug object. It is not `o`, so that no wildcard takes the file into the next link.
const OBJECT_EXTENSION: &str = "macho-opt-debug";

/// The places for one image, which need not exist yet.
pub struct Places {
    /// The image's path as the user gave it.
    given: PathBuf,
    /// The image's absolute path.
    image: PathBuf,
    /// The bundles around the image, from the innermost.
    bundles: Vec<PathBuf>,
}

/// A dSYM that may be an image's.
pub struct Candidate {
    pub path: PathBuf,
    /// Whether the dSYM's name or folder says that it is the image's. Otherwise it may belong to a copy.
    pub is_own: bool,
}

impl Places {
    pub fn of(image: &Path) -> Result<Self> {
        let (given, absolute) = (image.to_owned(), std::path::absolute(image).in_file(image)?);
        let folder = absolute.parent().and_then(|folder| folder.canonicalize().ok());
        let image = folder.zip(absolute.file_name()).map(|(folder, name)| folder.join(name)).unwrap_or(absolute);
        let nested = image.ancestors().skip(1).zip(image.ancestors());
        let bundles = nested.filter(|&(folder, child)| is_bundle(folder, child, &image));
        Ok(Self { bundles: bundles.map(|(folder, _)| folder.to_owned()).collect(), given, image })
    }

    /// Where a new dSYM goes.
    pub fn dsym(&self) -> PathBuf {
        self.folder().join(self.name()).with_added_extension("dSYM")
    }

    /// Where the object that a new debug map names goes.
    pub fn debug_object(&self) -> PathBuf {
        self.folder().join(self.name()).with_added_extension(OBJECT_EXTENSION)
    }

    /// Spells a path that lies beside the image as the user spelled the image's, so that reports are short.
    pub fn as_given(&self, path: &Path) -> PathBuf {
        let name = path.file_name().filter(|_| path.parent() == self.image.parent());
        name.map_or_else(|| path.to_owned(), |name| self.given.with_file_name(name))
    }

    /// The nearest folder that is not shipped with the image.
    pub fn folder(&self) -> PathBuf {
        if let Some(archive) = self.archive() {
            return archive.join(DSYMS_FOLDER);
        }
        let outermost = self.bundles.last().unwrap_or(&self.image);
        if let Some(sliced) = outermost.ancestors().skip(1).filter(|folder| is_sliced(folder)).last() {
            let inside = outermost.parent().and_then(|folder| folder.strip_prefix(sliced).ok());
            return sliced
                .with_added_extension(DSYMS_FOLDER)
                .components()
                .chain(inside.into_iter().flat_map(Path::components))
                .collect();
        }
        let payload = outermost.parent().filter(|folder| !self.bundles.is_empty() && folder.ends_with("Payload"));
        let shipped = outermost.ancestors().find(|folder| folder.ends_with(INSTALL_ROOT)).or(payload);
        shipped.unwrap_or(outermost).with_file_name("")
    }

    /// The name of the debugging files, less their extension. A bundle's main image takes the bundle's name, as
    /// in Xcode. Any other image in a bundle adds its own name to that.
    fn name(&self) -> OsString {
        let own = self.image.file_name().unwrap_or_default();
        match self.bundles.first().and_then(|bundle| bundle.file_name().zip(bundle.file_stem())) {
            Some((bundle, stem)) if stem == own => bundle.into(),
            Some((bundle, _)) => [bundle, own].join(OsStr::new(".")),
            None => own.into(),
        }
    }

    fn archive(&self) -> Option<&Path> {
        let products = self.image.ancestors().filter(|folder| folder.ends_with("Products"));
        products.filter_map(Path::parent).find(|folder| folder.extension().is_some_and(|found| found == "xcarchive"))
    }

    /// Every dSYM in the folders where builds put them. Only its UUID can tell whether it is the image's.
    pub fn candidates(&self) -> Vec<Candidate> {
        let owners = || [&self.image].into_iter().chain(&self.bundles);
        let mut names: Vec<_> = owners().map(|owner| owner.with_added_extension("dSYM")).chain([self.dsym()]).collect();
        names.extend(env::var_os("DWARF_DSYM_FILE_NAME").map(PathBuf::from));
        let near: Vec<_> = owners().map(|owner| owner.with_file_name("")).chain([self.folder()]).collect();
        let of_xcode = env::var_os("DWARF_DSYM_FOLDER_PATH").map(PathBuf::from);
        let folders = near.iter().flat_map(|folder| [folder.clone(), folder.join(DSYMS_FOLDER)]).chain(of_xcode);

        let mut found = vec![Candidate { path: self.image.with_added_extension("dwarf"), is_own: true }];
        for folder in folders {
            // Most of these folders do not exist.
            let mut paths: Vec<_> =
                fs::read_dir(&folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
            paths.retain(|path| path.extension().is_some_and(|found| found.eq_ignore_ascii_case("dSYM")));
            paths.sort();
            let holds_only_dsyms = folder.ends_with(DSYMS_FOLDER) || !near.contains(&folder);
            found.extend(paths.into_iter().map(|path| Candidate {
                is_own: holds_only_dsyms || names.iter().any(|name| name.file_name() == path.file_name()),
                path,
            }));
        }
        found
    }
}

/// Whether `folder` is a bundle, given the `child` of it that leads to `image`. The name alone does
/// not tell, since projects too have names like `site.app`.
fn is_bundle(folder: &Path, child: &Path, image: &Path) -> bool {
    let is_one_of = |names: &[&str]| names.iter().any(|name| child.ends_with(name));
    folder.extension().is_some_and(|extension| {
        let may_be_flat = FLAT_BUNDLES.iter().any(|known| extension == *known);
        let has_manifest = || folder.join("Info.plist").exists();
        let is_main_image = child == image && folder.file_stem() == image.file_name();
        is_one_of(&["Contents", "Versions"])
            || is_main_image && has_manifest()
            || may_be_flat && (child == image || is_one_of(&CODE_FOLDERS) || has_manifest())
    })
}

fn is_sliced(folder: &Path) -> bool {
    folder.extension().is_some_and(|extension| SLICED_BUNDLES.iter().any(|known| extension == *known))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_is_placed_where_it_would_be_shipped() {
        for (image, dsym) in [
            ("tool", "tool"),
            ("site.app/target/tool", "site.app/target/tool"),
            ("A.app/A", "A.app"),
            ("A.app/Contents/MacOS/helper", "A.app.helper"),
            ("A.app/PlugIns/E.appex/Frameworks/K.framework/K", "K.framework"),
            ("K.framework/Versions/A/K", "K.framework"),
            ("Echo.vst3/Contents/MacOS/Echo", "Echo.vst3"),
            ("K.xcframework/ios-arm64/K.framework/K", "K.xcframework.dSYMs/ios-arm64/K.framework"),
            ("K.xcframework/macos-arm64/libK.dylib", "K.xcframework.dSYMs/macos-arm64/libK.dylib"),
            ("T.artifactbundle/macos/bin/tool", "T.artifactbundle.dSYMs/macos/bin/tool"),
            ("A.app/Contents/Resources/K.xcframework/macos-arm64/libK.dylib", "A.app.libK.dylib"),
            ("Payload/A.app/A", "A.app"),
            ("InstallationBuildProductsLocation/Applications/A.app/A", "A.app"),
            ("A.xcarchive/Products/Applications/A.app/A", "A.xcarchive/dSYMs/A.app"),
        ] {
            let (root, expected) = (Path::new("/no such folder"), format!("{dsym}.dSYM"));
            assert_eq!(Places::of(&root.join(image)).unwrap().dsym(), root.join(expected));
        }
    }
}
