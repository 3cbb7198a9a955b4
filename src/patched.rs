//! A file described as its original bytes plus the few that differ.
//!
//! Rewrites touch a small share of a large file, so the result is never built in memory: the
//! verifier, the signer and the writer all read it through this one view.

use std::ops::Range;

/// Bytes with some of them replaced. The length never changes.
#[derive(Clone)]
pub struct Patched<'a> {
    base: &'a [u8],
    /// Ascending and disjoint.
    runs: Vec<Run>,
    replacements: Vec<u8>,
}

#[derive(Clone, Copy)]
struct Run {
    offset: usize,
    len: usize,
    /// Where the new bytes start in `replacements`.
    source: usize,
}

impl<'a> Patched<'a> {
    /// A view of `base` with nothing replaced yet.
    pub(crate) fn new(base: &'a [u8]) -> Self {
        Self { base, runs: Vec::new(), replacements: Vec::new() }
    }

    /// The original bytes.
    pub(crate) fn base(&self) -> &'a [u8] {
        self.base
    }

    /// Whether nothing has been replaced.
    pub fn is_unchanged(&self) -> bool {
        self.runs.is_empty()
    }

    /// Replaces the bytes at `offset`. Ascending calls take constant time.
    ///
    /// # Panics
    /// If the bytes pass the end or were replaced already: either is a fault in the caller.
    pub(crate) fn put(&mut self, offset: usize, bytes: &[u8]) {
        let end = offset + bytes.len();
        let index = match self.runs.last() {
            Some(last) if last.offset + last.len > offset => self.first_run_past(offset),
            _ => self.runs.len(),
        };
        let limit = self.runs.get(index).map_or(self.base.len(), |next| next.offset);
        assert!(end <= limit, "patch at {offset:#x} overlaps another or passes the end");
        let source = self.replacements.len();
        match self.runs[..index].last_mut() {
            Some(run) if (run.offset + run.len, run.source + run.len) == (offset, source) => run.len += bytes.len(),
            _ => self.runs.insert(index, Run { offset, len: bytes.len(), source }),
        }
        self.replacements.extend_from_slice(bytes);
    }

    /// Takes over the replacements of `part`, a view of the bytes from `offset` on.
    pub(crate) fn include(&mut self, offset: usize, part: &Patched<'_>) {
        for (at, bytes) in part.patches() {
            self.put(offset + at, bytes);
        }
    }

    /// Each replacement with its offset, ascending.
    pub fn patches(&self) -> impl Iterator<Item = (usize, &[u8])> {
        self.patches_in(0..self.base.len())
    }

    /// The replacements that overlap `range`. They are not clipped to it.
    pub(crate) fn patches_in(&self, range: Range<usize>) -> impl Iterator<Item = (usize, &[u8])> {
        self.runs[self.first_run_past(range.start)..]
            .iter()
            .take_while(move |run| run.offset < range.end)
            .map(|run| (run.offset, &self.replacements[run.source..][..run.len]))
    }

    /// Whether any byte of `range` is replaced.
    pub(crate) fn touches(&self, range: &Range<usize>) -> bool {
        self.patches_in(range.clone()).next().is_some()
    }

    /// The resulting bytes of `range`, copied through `buffer` only if some were replaced.
    pub(crate) fn read<'b>(&'b self, range: Range<usize>, buffer: &'b mut Vec<u8>) -> &'b [u8] {
        let mut patches = self.patches_in(range.clone()).peekable();
        if patches.peek().is_none() {
            return &self.base[range];
        }
        buffer.clear();
        buffer.extend_from_slice(&self.base[range.clone()]);
        for (offset, bytes) in patches {
            let (start, end) = (offset.max(range.start), (offset + bytes.len()).min(range.end));
            buffer[start - range.start..end - range.start].copy_from_slice(&bytes[start - offset..end - offset]);
        }
        buffer
    }

    /// The whole result.
    pub fn to_vec(&self) -> Vec<u8> {
        let mut result = self.base.to_vec();
        for (offset, bytes) in self.patches() {
            result[offset..][..bytes.len()].copy_from_slice(bytes);
        }
        result
    }

    fn first_run_past(&self, offset: usize) -> usize {
        self.runs.partition_point(|run| run.offset + run.len <= offset)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_window_agrees_with_the_whole() {
        let mut patched = Patched::new(b"0123456789");
        patched.put(6, b"xyz");
        patched.put(1, b"ab");
        let whole = patched.to_vec();
        assert_eq!(whole, b"0ab345xyz9");
        for start in 0..=10 {
            for end in start..=10 {
                assert_eq!(patched.read(start..end, &mut Vec::new()), &whole[start..end]);
            }
        }
    }
}
