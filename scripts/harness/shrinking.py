"""Sizes read from an image's own bytes, and the tools that a shrunk image is compared with."""

import struct
import threading
from functools import cache
from pathlib import Path

from . import macho
from .checks import SCRIPTS, Word, run
from .corpus import Image
from .toolchain import linker_program

ALL_PASSES = ["--outline", "--compact-unwind"]
LLD_SIZE_FLAGS = ["--icf=all", "--tail-merge-strings", "--bp-compression-sort=function"]
_installing = threading.Lock()


def code_size(path: Path) -> int:
    """The bytes of all the sections that hold instructions."""
    image = macho.arm64_slice(path)
    sections = (at for segment in macho.commands(image, macho.LC_SEGMENT_64) for at in segment[72::80])
    headers = (struct.unpack_from("<40xQ16xI", image, at) for at in sections)
    return sum(size for size, flags in headers if flags & macho.S_ATTR_INSTRUCTIONS)


def segment_size(path: Path, name: str) -> int:
    image = macho.arm64_slice(path)
    segments = (struct.unpack_from("<8x16s24xQ", image, at.start) for at in macho.commands(image, macho.LC_SEGMENT_64))
    return int(next(size for found, size in segments if found.rstrip(b"\0") == name.encode()))


def size_without_symbols(path: Path) -> int:
    """The file less its symbol table and strings, so that dropping the debug map counts for nothing."""
    image = macho.arm64_slice(path)
    (command,) = macho.commands(image, macho.LC_SYMTAB)
    symbols, strings = struct.unpack_from("<12xI4xI", image, command.start)
    return int(len(image) - 16 * symbols - strings)


def relink(image: Image, output: Path, *flags: Word) -> Path:
    """Links a corpus program again, with further flags."""
    arguments = (image.path.parent / "link-args").read_text().splitlines()
    run(linker_program(image.linker), *arguments, *flags, "-o", output)
    return output


@cache
def _cctools() -> Path:
    script = 'set -e; source "$0"; from_conda cctools cctools_osx-arm64 sigtool'
    with _installing:
        return Path(run("bash", "-c", script, SCRIPTS / "macho-run/toolchain.sh", timeout=None).stdout.strip())


def apple_tool(name: str) -> Path:
    """One of Apple's cctools, built for Linux; or sigtool's `codesign`."""
    return next(iter([*_cctools().glob(f"arm64-apple-darwin*-{name}"), _cctools() / name]))
