//! A wheel's `RECORD`: a CSV file with the name, hash and size of each member.

use std::collections::HashMap;
use std::ops::Range;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use memchr::memmem;
use sha2::{Digest, Sha256, Sha384, Sha512};

use crate::error::{Result, bail, error};

/// A parsed `RECORD`. New hashes and sizes replace the old ones in its text, so it keeps its quoting and
/// line endings.
pub(super) struct Record {
    text: Vec<u8>,
    rows: HashMap<Vec<u8>, Row>,
}

struct Row {
    function: Vec<u8>,
    /// Where the base-64 digits of the hash are in the text.
    hash: Range<usize>,
    /// Where the size is, unless it is left out.
    size: Option<Range<usize>>,
}

/// The new fields of a row, each with the text that it replaces.
pub(super) struct NewRow(Vec<(Range<usize>, String)>);

impl Record {
    pub fn parse(text: Vec<u8>) -> Result<Self> {
        let mut reader = csv::ReaderBuilder::new().has_headers(false).flexible(true).from_reader(&*text);
        let (mut rows, mut row) = (HashMap::new(), csv::ByteRecord::new());
        while reader.read_byte_record(&mut row).map_err(|cause| error!(Malformed, "{cause}"))? {
            let Some(equals) = row.get(1).and_then(|hash| memchr::memchr(b'=', hash)) else { continue };
            let (function, padded) = (&row[1][..equals], &row[1][equals + 1..]);
            let digits = &padded[..memchr::memchr(b'=', padded).unwrap_or(padded.len())];
            let line = row.position().map_or(0, |start| start.byte() as usize)..reader.position().byte() as usize;
            let Some(start) = memmem::rfind(&text[line.clone()], digits).map(|at| line.start + at) else {
                bail!(Malformed, "the hash of {} is not plain base 64", row[0].escape_ascii());
            };
            let hash = start..start + digits.len();
            let size = row.get(2).filter(|size| !size.is_empty()).and_then(|size| {
                memmem::find(&text[hash.end..line.end], size).map(|at| hash.end + at..hash.end + at + size.len())
            });
            if rows.insert(row[0].to_vec(), Row { function: function.into(), hash, size }).is_some() {
                bail!(Malformed, "{} is listed twice", row[0].escape_ascii());
            }
        }
        Ok(Self { text, rows })
    }

    /// Fails unless a member matches its listed hash. Writing a new hash would otherwise hide the damage.
    pub fn check(&self, name: &[u8], contents: &[u8]) -> Result<()> {
        let (listed, hash) = self.hash(name, contents)?;
        if self.text[listed.hash.clone()] != *hash.as_bytes() {
            bail!(Mismatch, "does not match its hash in RECORD: the wheel is damaged");
        }
        Ok(())
    }

    /// The row for a member's new contents.
    pub fn row(&self, name: &[u8], contents: &[u8]) -> Result<NewRow> {
        let (listed, hash) = self.hash(name, contents)?;
        let size = listed.size.clone().map(|place| (place, contents.len().to_string()));
        Ok(NewRow([(listed.hash.clone(), hash)].into_iter().chain(size).collect()))
    }

    /// Hashes a member with the function that is listed for it.
    fn hash(&self, name: &[u8], contents: &[u8]) -> Result<(&Row, String)> {
        let Some(listed) = self.rows.get(name) else { bail!(Mismatch, "has no hash in RECORD") };
        let hash = match &*listed.function {
            b"sha256" => URL_SAFE_NO_PAD.encode(Sha256::digest(contents)),
            b"sha384" => URL_SAFE_NO_PAD.encode(Sha384::digest(contents)),
            b"sha512" => URL_SAFE_NO_PAD.encode(Sha512::digest(contents)),
            other => bail!(Refused, "RECORD hashes it with {}, which is not supported", other.escape_ascii()),
        };
        Ok((listed, hash))
    }

    /// The text with `rows` replaced. Each row must belong to a different member.
    pub fn with(&self, rows: Vec<NewRow>) -> Vec<u8> {
        let mut fields: Vec<_> = rows.into_iter().flat_map(|row| row.0).collect();
        fields.sort_by_key(|(place, _)| place.start);
        let (mut text, mut copied) = (Vec::new(), 0);
        for (place, field) in fields {
            text.extend([&self.text[copied..place.start], field.as_bytes()].concat());
            copied = place.end;
        }
        text.extend(&self.text[copied..]);
        text
    }
}
