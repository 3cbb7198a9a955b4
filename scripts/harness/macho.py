"""Counts taken from an image's bytes, so that no check rests on the product's own report."""

import struct
from array import array
from collections.abc import Iterator
from pathlib import Path

NOP = 0xD503201F
CPU_TYPE_ARM64 = 0x0100000C
LC_SYMTAB = 0x2
LC_SEGMENT_64 = 0x19
LC_LINKER_OPTIMIZATION_HINT = 0x2E
S_ATTR_INSTRUCTIONS = 0x80000400  # pure, or some


def arm64_slice(path: Path) -> bytes:
    data = path.read_bytes()
    if not data.startswith(b"\xca\xfe\xba\xbe"):
        return data
    (count,) = struct.unpack_from(">I", data, 4)
    slices = struct.iter_unpack(">5I", data[8 : 8 + 20 * count])
    return next(data[offset : offset + size] for cpu, _, offset, size, _ in slices if cpu == CPU_TYPE_ARM64)


def commands(image: bytes, wanted: int) -> Iterator[range]:
    """Where each load command of one kind lies."""
    at = 32
    for _ in range(struct.unpack_from("<I", image, 16)[0]):
        kind, size = struct.unpack_from("<II", image, at)
        if kind == wanted:
            yield range(at, at + size)
        at += size


def code(path: Path) -> "array[int]":
    """The words of every section that holds instructions, but for the stubs that the linker wrote."""
    image, words = arm64_slice(path), array("I")
    for segment in commands(image, LC_SEGMENT_64):
        for section in segment[72::80]:
            name, size, offset, flags = struct.unpack_from("<16s24xQI12xI", image, section)
            if flags & S_ATTR_INSTRUCTIONS and not name.startswith(b"__stub"):
                words.frombytes(image[offset : offset + size // 4 * 4])
    return words


def removed(before: Path, after: Path) -> int:
    """How many more NOPs `after` has."""
    return code(after).count(NOP) - code(before).count(NOP)


def header_address(image: bytes) -> int:
    """Where `__TEXT` starts."""
    segments = (struct.unpack_from("<8x16sQ", image, at.start) for at in commands(image, LC_SEGMENT_64))
    return int(next(address for name, address in segments if name.rstrip(b"\0") == b"__TEXT"))
