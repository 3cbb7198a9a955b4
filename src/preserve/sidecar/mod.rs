//! The sidecar file. `docs/sidecar.md` defines the format.

mod binding;
mod lists;

use twox_hash::XxHash3_128;

use self::binding::Binding;
use super::codec::{Reader, Writer};
use super::{Preserved, Purpose};
use crate::error::{Context, Result, bail};
use crate::read::{Image, limits};

const MAGIC: &[u8; 12] = b"macho-opt\0rl";
const VERSION: u32 = 2;

/// An XXH3-128 hash. It guards against accidents, not forgery.
type Digest = [u8; 16];

fn digest(bytes: &[u8]) -> Digest {
    XxHash3_128::oneshot(bytes).to_le_bytes()
}

/// The key that pairs a sidecar with its image: a digest of the UUID and the other hashed load commands.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct SidecarKey(Vec<u8>);

impl SidecarKey {
    pub fn of_image(image: &Image) -> Self {
        Self(binding::commands_digest(image).into())
    }

    /// The key in a sidecar. `None` if the file is not a sidecar.
    pub fn of_file(file: &[u8]) -> Result<Option<Self>> {
        if !file.starts_with(MAGIC) {
            return Ok(None);
        }
        let digests = Reader(body(file)?.bytes).list(Reader::bytes).context(|| "the sidecar is damaged")?;
        Ok(digests.first().map(|digest| Self(digest.to_vec())))
    }
}

pub(super) fn write(image: &Image, preserved: &Preserved) -> Result<Vec<u8>> {
    let mut out = Writer([&MAGIC[..], &VERSION.to_le_bytes()].concat());
    binding::write(&mut out, image, preserved)?;
    lists::write(&mut out, preserved);
    let checksum = digest(&out.0);
    out.0.extend(checksum);
    Ok(out.0)
}

pub(super) fn read(image: &Image, file: &[u8], purpose: Purpose) -> Result<Preserved> {
    let Body { version, bytes } = body(file)?;
    let mut reader = Reader(bytes);
    let binding = Binding::read(&mut reader).context(|| "the sidecar is damaged")?;
    let (preserved, same_image) =
        rayon::join(|| lists::read(&mut reader, version, purpose), || binding.check_all_but_code(image));
    same_image?;
    let mut preserved = preserved.context(|| "the sidecar is damaged")?;
    preserved.rewrites = binding.check_code(image, &preserved.atoms)?;
    Ok(preserved)
}

struct Body<'a> {
    version: u32,
    /// Everything between the version and the checksum.
    bytes: &'a [u8],
}

/// Checks a sidecar's header and checksum.
fn body(file: &[u8]) -> Result<Body<'_>> {
    let Some((version, rest)) = file.strip_prefix(MAGIC).and_then(<[u8]>::split_first_chunk) else {
        bail!(Malformed, "not a sidecar: `macho-opt preserve` writes one");
    };
    limits::SIDECAR.admit(file.len())?;
    let version = u32::from_le_bytes(*version);
    if !(1..=VERSION).contains(&version) {
        bail!(Refused, "the sidecar has version {version}, and this program reads versions 1 to {VERSION}");
    }
    match rest.split_last_chunk() {
        Some((body, checksum)) if digest(&file[..file.len() - checksum.len()]) == *checksum => {
            Ok(Body { version, bytes: body })
        }
        _ => bail!(Malformed, "the sidecar's checksum is wrong: it is truncated or damaged"),
    }
}
