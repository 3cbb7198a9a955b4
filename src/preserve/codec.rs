//! The compact encoding of numbers, addresses and byte strings that the sidecar uses.

use std::io::{Read, Write};

use flate2::Compression;
use flate2::bufread::DeflateDecoder;
use flate2::write::DeflateEncoder;

use crate::addr::Addr;
use crate::emit::leb128::push_unsigned;
use crate::error::{Result, bail, error};
use crate::read::link_inputs::uleb128;

/// The most that one deflated part may expand to.
const MAX_INFLATED: u64 = 64 << 20;

#[derive(Default)]
pub(super) struct Writer(pub Vec<u8>);

impl Writer {
    /// Writes an unsigned LEB128.
    #[inline]
    pub fn number(&mut self, value: u64) {
        push_unsigned(&mut self.0, value);
    }

    /// Writes a signed number in zigzag form: 0, -1, 1, -2 become 0, 1, 2, 3.
    #[inline]
    pub fn signed(&mut self, value: i64) {
        self.number((value << 1 ^ value >> 63) as u64);
    }

    /// Writes `addr` as its distance from `last`, and then sets `last` to `addr`.
    #[inline]
    pub fn addr(&mut self, last: &mut Addr, addr: Addr) {
        self.signed(addr - std::mem::replace(last, addr));
    }

    pub fn bytes(&mut self, bytes: &[u8]) {
        self.number(bytes.len() as u64);
        self.0.extend_from_slice(bytes);
    }

    /// Writes a count, and then each item.
    pub fn list<T>(&mut self, items: &[T], mut write: impl FnMut(&mut Self, &T)) {
        self.number(items.len() as u64);
        items.iter().for_each(|item| write(self, item));
    }
}

/// The inverse of [`Writer`].
pub(super) struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    #[inline]
    pub fn number(&mut self) -> Result<u64> {
        uleb128(&mut self.0)
    }

    /// Reads a number that must fit a smaller type.
    #[inline]
    pub fn narrow<T: TryFrom<u64>>(&mut self) -> Result<T> {
        self.number()?.try_into().map_err(|_| error!(Malformed, "a number is too large"))
    }

    #[inline]
    pub fn signed(&mut self) -> Result<i64> {
        self.number().map(|number| (number >> 1) as i64 ^ -((number & 1) as i64))
    }

    #[inline]
    pub fn addr(&mut self, last: &mut Addr) -> Result<Addr> {
        *last = last.offset(self.signed()?);
        Ok(*last)
    }

    pub fn bytes(&mut self) -> Result<&'a [u8]> {
        let len: usize = self.narrow()?;
        self.0.split_off(..len).ok_or_else(|| error!(Malformed, "a part passes the end"))
    }

    #[inline]
    pub fn list<T>(&mut self, mut read: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let count: usize = self.narrow()?;
        if count > self.0.len() {
            bail!(Malformed, "a list passes the end");
        }
        let mut items = Vec::with_capacity(count);
        for _ in 0..count {
            items.push(read(self)?);
        }
        Ok(items)
    }
}

pub(super) fn deflate(bytes: &[u8]) -> Result<Vec<u8>> {
    let mut encoder = DeflateEncoder::new(Vec::new(), Compression::new(2));
    encoder.write_all(bytes)?;
    Ok(encoder.finish()?)
}

pub(super) fn inflate(bytes: &[u8]) -> Result<Vec<u8>> {
    let mut inflated = Vec::with_capacity(bytes.len() * 3);
    match DeflateDecoder::new(bytes).take(MAX_INFLATED).read_to_end(&mut inflated) {
        Ok(len) if (len as u64) < MAX_INFLATED => Ok(inflated),
        _ => bail!(Malformed, "a compressed part is damaged"),
    }
}
