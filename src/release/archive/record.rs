//! A wheel's `RECORD`: a CSV file with the name, hash and size of each member.

use std::collections::HashMap;
use std::ops::Range;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use sha2::digest::DynDigest;

use crate::error::{Result, bail, error};
use crate::patched::Patched;

/// Optimising changes no size, so a new hash takes exactly the place of the old one, and the
/// file keeps its quoting and line endings.
pub(super) struct Record {
    text: Vec<u8>,
    hashes: HashMap<Vec<u8>, ListedHash>,
}

struct ListedHash {
    function: Vec<u8>,
    /// Where its base-64 digits are in the text.
    digits: Range<usize>,
}

/// New digits for a hash, and where they go.
pub(super) type NewHash = (usize, String);

impl Record {
    pub fn parse(text: Vec<u8>) -> Result<Self> {
        let mut reader = csv::ReaderBuilder::new().has_headers(false).flexible(true).from_reader(&*text);
        let (mut hashes, mut row) = (HashMap::new(), csv::ByteRecord::new());
        while reader.read_byte_record(&mut row).map_err(|cause| error!(Malformed, "{cause}"))? {
            let Some(equals) = row.get(1).and_then(|hash| memchr::memchr(b'=', hash)) else { continue };
            let (function, padded) = (&row[1][..equals], &row[1][equals + 1..]);
            let digits = &padded[..memchr::memchr(b'=', padded).unwrap_or(padded.len())];
            let line = row.position().map_or(0, |start| start.byte() as usize)..reader.position().byte() as usize;
            let Some(start) = memchr::memmem::rfind(&text[line.clone()], digits).map(|at| line.start + at) else {
                bail!(Malformed, "the hash of {} is not plain base 64", row[0].escape_ascii());
            };
            let listed = ListedHash { function: function.into(), digits: start..start + digits.len() };
            if hashes.insert(row[0].to_vec(), listed).is_some() {
                bail!(Malformed, "{} is listed twice", row[0].escape_ascii());
            }
        }
        Ok(Self { text, hashes })
    }

    /// Fails unless a member matches its listed hash: a new one would hide the damage.
    pub fn check(&self, name: &[u8], contents: &[u8]) -> Result<()> {
        let (start, digits) = self.hash(name, &Patched::new(contents))?;
        if self.hashes[name].digits.len() != digits.len() || !self.text[start..].starts_with(digits.as_bytes()) {
            bail!(Mismatch, "does not match its hash in RECORD: the wheel is damaged");
        }
        Ok(())
    }

    /// Hashes a member with the function that is listed for it.
    pub fn hash(&self, name: &[u8], contents: &Patched) -> Result<NewHash> {
        let Some(listed) = self.hashes.get(name) else { bail!(Mismatch, "has no hash in RECORD") };
        let mut hasher: Box<dyn DynDigest> = match &*listed.function {
            b"sha256" => Box::new(sha2::Sha256::default()),
            b"sha384" => Box::new(sha2::Sha384::default()),
            b"sha512" => Box::new(sha2::Sha512::default()),
            other => bail!(Refused, "RECORD hashes it with {}, which is not supported", other.escape_ascii()),
        };
        crate::write::in_chunks(contents, |chunk| {
            hasher.update(chunk);
            Ok(())
        })?;
        let mut hash = vec![0; hasher.output_size()];
        hasher.finalize_into_reset(&mut hash).expect("the buffer has the hash's size");
        Ok((listed.digits.start, URL_SAFE_NO_PAD.encode(hash)))
    }

    /// The text with new hashes, each of a member that passed [`check`](Self::check).
    pub fn with(&self, mut hashes: Vec<NewHash>) -> Patched<'_> {
        let mut text = Patched::new(&self.text);
        hashes.sort();
        hashes.iter().for_each(|(start, digits)| text.put(*start, digits.as_bytes()));
        text
    }
}
