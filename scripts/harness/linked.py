"""A linked image as LLVM's tools and its own bytes show it. Nothing here comes from the product."""

import re
import struct
from bisect import bisect_right
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from . import macho
from .checks import run

N_STAB, N_TYPE, N_SECT = 0xE0, 0x0E, 0x0E
ADDRESS_BITS = (1 << 56) - 1

# Each PC-relative form: its mask and value, and the lowest bit and the width of its distance in words.
RELATIVE = (
    (0x7C000000, 0x14000000, 0, 26),  # b, bl
    (0xFF000000, 0x54000000, 5, 19),  # b.cond
    (0x7E000000, 0x34000000, 5, 19),  # cbz, cbnz
    (0x7E000000, 0x36000000, 5, 14),  # tbz, tbnz
    (0x3B000000, 0x18000000, 5, 19),  # literal loads
)


def signed(value: int, bits: int) -> int:
    return (value & (1 << bits) - 1 ^ 1 << bits - 1) - (1 << bits - 1)


def relative_field(word: int) -> int:
    """The bits that hold the distance of a branch or a literal load; none in any other word."""
    return next(((1 << bits) - 1 << low for mask, value, low, bits in RELATIVE if word & mask == value), 0)


def branch_target(word: int, address: int) -> int | None:
    """Where a branch or a literal load leads."""
    found = (signed(word >> low, bits) for mask, value, low, bits in RELATIVE if word & mask == value)
    return next((address + 4 * distance for distance in found), None)


@dataclass(frozen=True)
class Section:
    name: str
    start: int
    end: int
    offset: int
    """In the file; 0 if it is filled with zeros."""


@dataclass(frozen=True)
class Symbol:
    name: str
    address: int
    section: Section


class Linked:
    def __init__(self, path: Path) -> None:
        self.path, self.data = path, macho.arm64_slice(path)
        places = (at for segment in macho.commands(self.data, macho.LC_SEGMENT_64) for at in segment[72::80])
        headers = (struct.unpack_from("<16s16sQQI", self.data, at) for at in places)
        self.sections = [
            Section((segment + b"," + name).replace(b"\0", b"").decode(), start, start + size, offset)
            for name, segment, start, size, offset in headers
        ]
        self.text = self.sections[0]

    @cached_property
    def symbols(self) -> list[Symbol]:
        """Those that lie in their sections, in the order of the table."""
        (command,) = macho.commands(self.data, macho.LC_SYMTAB)
        offset, count, strings = struct.unpack_from("<8x3I", self.data, command.start)
        symbols = []
        for name, kind, section, address in struct.iter_unpack("<IBB2xQ", self.data[offset : offset + 16 * count]):
            if kind & (N_STAB | N_TYPE) == N_SECT and address >= self.sections[section - 1].start:
                text = self.data[strings + name : self.data.index(0, strings + name)].decode()
                symbols.append(Symbol(text, address, self.sections[section - 1]))
        return symbols

    @cached_property
    def labels(self) -> dict[int, str]:
        """One name for each address that has any, ascending. Symbols of the same name are numbered."""
        numbered, seen = [], Counter[str]()
        for symbol in self.symbols:
            numbered.append((symbol.address, f"{symbol.name}#{seen[symbol.name]}".removesuffix("#0")))
            seen[symbol.name] += 1
        return dict(sorted(numbered))

    @cached_property
    def _label_addresses(self) -> list[int]:
        return list(self.labels)

    @cached_property
    def _fixup_listing(self) -> str:
        tables = ("--rebase", "--bind", "--lazy-bind", "--weak-bind", "--dyld-info")
        return run("llvm-objdump-22", "--macho", *tables, self.path).stdout

    @cached_property
    def rebases(self) -> dict[int, int]:
        """The pointer at each place, with its tag."""
        by_opcodes = re.findall(r"^\S+ +\S+ +0x(\w+) +pointer$", self._fixup_listing, re.MULTILINE)
        chained = re.findall(r"^\S+ +\S+ +0x(\w+) +0x\w+ +rebase +0x(\w+)$", self._fixup_listing, re.MULTILINE)
        pointers = {int(place, 16): int.from_bytes(self.read(int(place, 16), 8), "little") for place in by_opcodes}
        return pointers | {int(place, 16): int(pointer, 16) for place, pointer in chained}

    @cached_property
    def binds(self) -> dict[int, str]:
        """The kind, addend, library and name of all that is bound at each place."""
        binds = defaultdict[int, str](str)
        for place, rest in re.findall(r"^\S+ +\S+ +0x(\w+) +(?:0x\w+ +)?(.*)$", self._fixup_listing, re.MULTILINE):
            if rest != "pointer" and not rest.startswith("rebase "):
                binds[int(place, 16)] += " ".join(rest.split())
        return dict(binds)

    def section_at(self, address: int) -> Section | None:
        """The last one that holds the address, or ends there."""
        return next((section for section in self.sections[::-1] if section.start <= address <= section.end), None)

    def offset_of(self, address: int) -> int:
        section = self.section_at(address)
        assert section is not None
        return section.offset + address - section.start

    def read(self, address: int, size: int) -> bytes:
        """No more than its section holds in the file."""
        section = self.section_at(address)
        if section is None or not section.offset:
            return b""
        offset = section.offset + address - section.start
        return self.data[offset : offset + min(size, section.end - address)]

    def word(self, address: int) -> int:
        return int.from_bytes(self.read(address, 4), "little")

    def name_of(self, address: int) -> str:
        """The nearest symbol of its section, or else the section, and an offset."""
        section = self.section_at(address)
        if section is None:
            return hex(address)
        index = bisect_right(self._label_addresses, address)
        label = self._label_addresses[index - 1] if index else 0
        name, start = (self.labels[label], label) if label >= section.start else (section.name, section.start)
        return f"{name}+{address - start:#x}"
