"""Writes an altered copy of a thin image that a linker signed.

tamper.py IN OUT STEP...    where each step is one of
    flip=OFFSET             flip bit 10 of the instruction at that file offset
    zero=SECTION            fill the section with zeros
    sign                    recompute the signature's page hashes
    fat                     wrap it in a fat file, after a slice for another processor
"""

import hashlib
import struct
import sys
from collections.abc import Callable, Iterator

LC_SEGMENT_64, LC_CODE_SIGNATURE = 0x19, 0x1D


def commands(image: bytearray, wanted: int) -> Iterator[tuple[int, int]]:
    at = 32
    for _ in range(struct.unpack_from("<I", image, 16)[0]):
        kind, size = struct.unpack_from("<II", image, at)
        if kind == wanted:
            yield at, size
        at += size


def flip(image: bytearray, offset: str) -> None:
    image[int(offset, 0) + 1] ^= 4


def zero(image: bytearray, name: str) -> None:
    for start, length in commands(image, LC_SEGMENT_64):
        for at in range(start + 72, start + length, 80):
            if image[at : at + 16].rstrip(b"\0") == name.encode():
                size, offset = struct.unpack_from("<QI", image, at + 40)
                image[offset : offset + size] = bytes(size)
                return
    sys.exit(f"no section {name}")


def sign(image: bytearray) -> None:
    ((command, _),) = commands(image, LC_CODE_SIGNATURE)
    (limit,) = struct.unpack_from("<I", image, command + 8)
    directory = limit + struct.unpack_from(">I", image, limit + 16)[0]
    at = directory + struct.unpack_from(">I", image, directory + 16)[0]
    page = 1 << image[directory + 39]
    for offset in range(0, limit, page):
        image[at : at + 32] = hashlib.sha256(image[offset : min(offset + page, limit)]).digest()
        at += 32


def fat(image: bytearray) -> None:
    x86_64 = (0x01000007, 3, 0x4000, 0x4000, 14)
    arm64 = (0x0100000C, 0, 0x8000, len(image), 14)
    image[:0] = struct.pack(">12I", 0xCAFEBABE, 2, *x86_64, *arm64).ljust(0x8000, b"\0")


ACTIONS: dict[str, Callable[..., None]] = {"flip": flip, "zero": zero, "sign": sign, "fat": fat}
source, destination, *steps = sys.argv[1:]
with open(source, "rb") as file:
    contents = bytearray(file.read())
for step in steps:
    action, *argument = step.split("=")
    ACTIONS[action](contents, *argument)
with open(destination, "wb") as output:
    output.write(contents)
