"""What other people's readers of Mach-O files make of an image: LIEF, Apple's unwinddump and Sentry's symbolic."""

import hashlib
import re
import struct
from bisect import bisect_right
from pathlib import Path
from typing import Any

from . import macho
from .checks import Failure, require, run
from .packages import python_module
from .shrinking import apple_tool

PINS = ("lief==1.0.0", "symbolic==13.9.0")
LC_CODE_SIGNATURE = 0x1D
CODE_DIRECTORY_MAGIC = b"\xfa\xde\x0c\x02"

Frames = tuple[tuple[str, str | None, int], ...]
"""The function, file and line of an address, and of each call that it is inlined into."""


def require_valid_signature(path: Path) -> int:
    """Checks each page hash of each code directory, and returns how many directories there are."""
    image, count = macho.arm64_slice(path), 0
    for command in macho.commands(image, LC_CODE_SIGNATURE):
        (start,) = struct.unpack_from("<I", image, command.start + 8)
        (blobs,) = struct.unpack_from(">I", image, start + 8)
        for _, offset in struct.iter_unpack(">II", image[start + 12 : start + 12 + 8 * blobs]):
            if not image.startswith(CODE_DIRECTORY_MAGIC, start + offset):
                continue
            hashes, pages, limit, size, kind, bits = struct.unpack_from(">16xI8xIIBBxB", image, start + offset)
            function = {1: hashlib.sha1, 2: hashlib.sha256}[kind]
            found = [function(image[at : min(limit, at + 2**bits)]).digest() for at in range(0, limit, 2**bits)]
            require(b"".join(found) == image[start + offset + hashes :][: pages * size], f"{path}: stale signature")
            count += 1
    return count


def layout_complaint(path: Path) -> str:
    """Why LIEF holds that Apple's tools could not sign the file, or nothing."""
    lief = python_module("lief", *PINS)
    lief.logging.disable()
    parsed = lief.MachO.parse(str(path), config=lief.MachO.ParserConfig.quick)
    if parsed is None:
        return "it cannot be parsed"
    is_sound, complaint = lief.MachO.check_layout(parsed)
    return "" if is_sound else str(complaint) or "it gives no reason"


class UnwindInfo:
    """The arm64 `__unwind_info`, as Apple's unwinddump lists it. Places count from the header."""

    def __init__(self, path: Path) -> None:
        result = run(apple_tool("unwinddump"), "-arch", "arm64", path)
        entries = re.findall(r"funcOffset=0x(\w+), encoding(?:\[ *\d+\])?=0x(\w+)", result.stdout)
        self.starts = [int(start, 16) for start, _ in entries]
        self.encodings = [int(encoding, 16) for _, encoding in entries]
        with_lsda = re.findall(r"funcOffset=0x(\w+), lsdaOffset", result.stdout)
        self.with_lsda = {int(start, 16) for start in with_lsda}
        self.complaints = re.findall(r"MISSING.*|.*(?:error|warning):.*", result.stdout + result.stderr)
        require(self.starts == sorted(self.starts), f"the unwind entries of {path} do not ascend")

    def encoding_at(self, place: int) -> int:
        index = bisect_right(self.starts, place)
        return self.encodings[index - 1] if index else 0


class SentryObject:
    """An image or a dSYM's DWARF file, as Sentry reads it to symbolicate a crash. Places count from the header."""

    def __init__(self, path: Path) -> None:
        errors = python_module("symbolic.exceptions", *PINS)
        try:
            self._archive = python_module("symbolic.debuginfo", *PINS).Archive.open(str(path))
            self._object: Any = self._archive.get_object(arch="arm64")
            self._symbols = self._object.make_symcache()
        except errors.SymbolicError as error:
            raise Failure(f"symbolic cannot read {path}: {error}") from None
        self.debug_id: str = self._object.debug_id

    def frames(self, place: int) -> Frames:
        return tuple((frame.symbol, frame.full_path, frame.line) for frame in self._symbols.lookup(place))

    def unwound_ranges(self) -> list[range]:
        """The code from which Sentry can walk the stack."""
        rules = self._object.make_cficache().open_stream().read().decode(errors="replace")
        found = ((int(start, 16), int(size, 16)) for start, size in re.findall(r"STACK CFI INIT (\w+) (\w+)", rules))
        return sorted((range(start, start + size) for start, size in found), key=lambda code: code.start)
