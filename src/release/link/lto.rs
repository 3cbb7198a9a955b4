//! Repairs a link map that names objects of link-time optimisation which the link did not keep.
//!
//! Asking lld to keep those objects can change the program: see `LinkCommand::can_keep_lto_objects`. So a
//! second link writes the same objects, and its image is thrown away. The first link's map is then given
//! their names. This is safe because reading a map always compares each object with the image.

use foldhash::HashSet;
use memchr::memmem;

/// What lld and ld64 call an object that was never written.
const UNKEPT: [&[u8]; 2] = [b"/tmp/lto.tmp", b"/tmp/lto.o"];

pub(super) fn lacks_objects(map: &[u8]) -> bool {
    object_names(map).any(|name| UNKEPT.contains(&name))
}

/// `map` with the objects' names from `second`, the map of a link that kept them. `None` if they do not pair up.
pub(super) fn with_objects_of(map: &[u8], second: &[u8]) -> Option<Vec<u8>> {
    let known: HashSet<_> = object_names(map).collect();
    let kept: Vec<_> = object_names(second).filter(|name| !known.contains(name)).collect();
    let unkept: Vec<_> = object_names(map).filter(|name| UNKEPT.contains(name)).collect();
    // If lld has added its one extra object, that comes first.
    let added = kept.len().checked_sub(unkept.len()).filter(|&added| added <= 1)?;
    let (mut named, mut copied) = (Vec::new(), 0);
    for (old, new) in unkept.into_iter().zip(&kept[added..]) {
        let start = map.element_offset(&old[0])?;
        named.extend([&map[copied..start], new].concat());
        copied = start + old.len();
    }
    named.extend(&map[copied..]);
    Some(named)
}

fn object_names(map: &[u8]) -> impl Iterator<Item = &[u8]> {
    let lines = map[..memmem::find(map, b"# Sections:").unwrap_or(0)].split(|&byte| byte == b'\n');
    lines.filter(|line| line.starts_with(b"[")).filter_map(|line| Some(&line[memmem::find(line, b"] ")? + 2..]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn passes_over_the_object_that_lld_adds() {
        let map = b"[  1] a.o\n[  2] /tmp/lto.tmp\n[  3] /tmp/lto.tmp\n# Sections:\n[  2] _f\n";
        let second = b"[  1] a.o\n[  2] d/0.o\n[  3] d/1.o\n[  4] d/2.o\n# Sections:\n";
        let named = with_objects_of(map, second).unwrap();
        assert_eq!(named, b"[  1] a.o\n[  2] d/1.o\n[  3] d/2.o\n# Sections:\n[  2] _f\n");
        assert!(lacks_objects(map) && !lacks_objects(&named));
        assert!(with_objects_of(map, b"[  1] a.o\n[  2] d/0.o\n# Sections:\n").is_none());
    }
}
