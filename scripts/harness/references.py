"""Compares two links of the same code by what each reference means, wherever things lie.

A target in code is a symbol and an offset. A stub or a GOT slot is what it is bound to. Data is a
symbol or section, an offset, and the bytes that lie there. All other bits of each function must be equal.
"""

import struct
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

from .linked import ADDRESS_BITS, Linked, branch_target, relative_field, signed

ADR_FIELD, OFFSET_FIELD = 0x60FFFFE0, 0x003FFC00
CONTENT_BYTES = 16
CALLEE_SAVED = range(19, 29)


def is_adrp(word: int) -> bool:
    return word & 0x9F000000 == 0x90000000


def is_adr(word: int) -> bool:
    return word & 0x9F000000 == 0x10000000


def adr_target(word: int, address: int) -> int:
    """Of an `adr` or an `adrp`."""
    distance = signed(word >> 3 & ~3 | word >> 29 & 3, 21)
    return (address & ~0xFFF) + (distance << 12) if is_adrp(word) else address + distance


def page_offset(word: int) -> int | None:
    """The offset of an `add`, a load or a store that can complete an `adrp`."""
    if word & 0xFFC00000 == 0x91000000:
        return word >> 10 & 0xFFF
    if word & 0x3B000000 == 0x39000000:
        return (word >> 10 & 0xFFF) << (4 if word & 0x04800000 == 0x04800000 else word >> 30)
    return None


def overwrites(word: int, register: int) -> bool:
    """It errs towards yes, which only leaves an offset without its page."""
    if word & 0xFC000000 == 0x94000000 or word & 0xFFFFFC1F == 0xD63F0000:  # bl, blr
        return register not in CALLEE_SAVED
    if word & 0x1C000000 == 0x14000000:  # other branches, and system instructions
        return word & 0xFFE0001F == 0xD5200000 | register  # mrs
    if word & 0x0A000000 == 0x08000000:  # loads and stores
        is_pair = word & 0x3A000000 == 0x28000000
        is_plain_store = word & (0x00400000 if is_pair else 0x00C00000) == 0 and word & 0x3B200C00 != 0x38200000
        if word & 0x04000000 or is_plain_store and word & 0x3B000000 != 0x18000000:
            return False
        return register == word & 31 or is_pair and register == word >> 10 & 31
    return register == word & 31


def completions(words: tuple[int, ...], start: int) -> Iterator[int]:
    """The words that add an offset to the page of the `adrp` at `start`, along direct branches."""
    register, pending, seen = words[start] & 31, [start + 1], set()
    while pending:
        index = pending.pop()
        if index in seen or not 0 <= index < len(words):
            continue
        seen.add(index)
        word = words[index]
        if word >> 5 & 31 == register and page_offset(word) is not None:
            yield index
        if overwrites(word, register):
            continue
        is_branch = word & 0x1C000000 == 0x14000000 and word & 0xFC000000 != 0x94000000
        if is_branch and (target := branch_target(word, 4 * index)) is not None:
            pending.append(target // 4)
        ends = word & 0xFC000000 == 0x14000000 or word & 0xFFBF0000 == 0xD61F0000 or word >> 21 == 0x6A1  # b, br, brk
        pending += [] if ends else [index + 1]


@dataclass(frozen=True)
class Function:
    address: int
    words: tuple[int, ...]

    def page(self, index: int) -> int:
        return adr_target(self.words[index], self.address + 4 * index)


def functions(image: Linked) -> dict[str, Function]:
    """Without the zeros that pad them."""
    starts = [address for address in image.labels if image.text.start <= address < image.text.end]
    found = {}
    for start, end in pairwise([*starts, image.text.end]):
        code = image.read(start, end - start)
        count = -(-len(code.rstrip(b"\0")) // 4)
        found[image.labels[start]] = Function(start, struct.unpack_from(f"<{count}I", code))
    return found


def meaning(image: Linked, address: int) -> str:
    section = image.section_at(address)
    name = section.name.split(",")[1] if section else ""
    if section == image.text:
        return image.name_of(address)
    if name == "__stubs" and is_adrp(image.word(address)):
        slot = adr_target(image.word(address), address) + (page_offset(image.word(address + 4)) or 0)
        return f"stub of {meaning(image, slot)}"
    if name in ("__got", "__la_symbol_ptr") and (address in image.binds or address in image.rebases):
        return f"slot of {image.binds.get(address) or pointer_meaning(image, address)}"
    if name == "__stub_helper":
        return image.name_of(address)
    # The pointers among these bytes are compared on their own.
    content = bytearray(image.read(address, CONTENT_BYTES))
    for place in range(address & ~7, address + len(content), 8):
        if place in image.rebases or place in image.binds:
            content[max(place - address, 0) : place + 8 - address] = bytes(place + 8 - max(place, address))
    return f"{image.name_of(address)} {content.hex()}"


def pointer_meaning(image: Linked, place: int) -> str:
    pointer = image.rebases[place]
    return f"{meaning(image, pointer & ADDRESS_BITS)} tag {pointer >> 56}"


@dataclass
class Comparison:
    one: Linked
    other: Linked
    compared: Counter[str] = field(default_factory=Counter)
    """How many references of each kind."""
    differences: dict[str, str] = field(default_factory=dict)
    """By the name of the place."""

    def run(self) -> "Comparison":
        ours, theirs = functions(self.one), functions(self.other)
        self.differences |= dict.fromkeys(ours.keys() ^ theirs.keys(), "only one image has this function")
        pairs = {name: (function, theirs[name]) for name, function in ours.items() if name in theirs}
        self._pages = {
            (one.page(index), other.page(index))
            for one, other in pairs.values()
            for index, (word, _) in enumerate(zip(one.words, other.words, strict=False))
            if is_adrp(word)
        }
        for name, (one, other) in pairs.items():
            if len(one.words) == len(other.words):
                self._compare_code(name, one, other)
            else:
                self.differences[name] = f"{len(one.words)} instructions, not {len(other.words)}"
        self._compare_pointers()
        return self

    def _require_same(self, kind: str, place: str, one: int, other: int) -> None:
        self.compared[kind] += 1
        if (found := meaning(self.one, one)) != (wanted := meaning(self.other, other)):
            self.differences[place] = f"{kind} to {found}, not {wanted}"

    def _compare_code(self, name: str, one: Function, other: Function) -> None:
        paired = set()
        pages = [index for index, word in enumerate(one.words) if is_adrp(word)]
        for page in pages:
            uses = list(completions(one.words, page))
            paired.update(uses)
            for use in uses:
                targets = (code.page(page) + (page_offset(code.words[use]) or 0) for code in (one, other))
                self._require_same("adrp pair", f"{name}+{4 * use:#x}", *targets)
            if not uses:
                self._compare_lone_page(f"{name}+{4 * page:#x}", one.page(page), other.page(page))
        for index, (ours, theirs) in enumerate(zip(one.words, other.words, strict=True)):
            if ours == theirs and ours & 0x10000000 == 0:
                continue  # Every PC-relative form has this bit.
            place, here, there = f"{name}+{4 * index:#x}", one.address + 4 * index, other.address + 4 * index
            free = relative_field(ours)
            if free:
                kind = "literal load" if ours & 0x08000000 else "branch"
                self._require_same(kind, place, branch_target(ours, here) or 0, branch_target(theirs, there) or 0)
            elif is_adr(ours) or is_adrp(ours):
                free = ADR_FIELD
                if is_adr(ours):
                    self._require_same("adr", place, adr_target(ours, here), adr_target(theirs, there))
            elif ours != theirs and (offset := page_offset(ours)) is not None:
                free = OFFSET_FIELD
                if index not in paired:
                    self._compare_lone_offset(place, offset, page_offset(theirs) or 0)
            if (ours ^ theirs) & ~free:
                self.differences[place] = f"{ours:08x}, not {theirs:08x}"

    def _compare_lone_page(self, place: str, one: int, other: int) -> None:
        """Its offset is past a computed branch, or in another function. Something must be on both pages."""
        self.compared["lone page"] += 1
        names = {self.one.name_of(one + offset) for offset in range(0x1000)}
        if not any(self.other.name_of(other + offset) in names for offset in range(0x1000)):
            self.differences[place] = f"the page of {self.one.name_of(one)}, not {self.other.name_of(other)}"

    def _compare_lone_offset(self, place: str, one: int, other: int) -> None:
        """The two must mean the same from the pages of some `adrp`."""
        self.compared["lone offset"] += 1
        if not any(self.one.name_of(ours + one) == self.other.name_of(theirs + other) for ours, theirs in self._pages):
            self.differences[place] = f"offset {one:#x}, which is {other:#x} from no page"

    def _compare_pointers(self) -> None:
        def pointers(image: Linked) -> dict[str, str]:
            rebased = {image.name_of(place): pointer_meaning(image, place) for place in image.rebases}
            return rebased | {f"{image.name_of(place)}, bound": bound for place, bound in image.binds.items()}

        ours, theirs = pointers(self.one), pointers(self.other)
        self.compared["pointer"] += len(ours)
        for place in ours.keys() | theirs.keys():
            if ours.get(place) != theirs.get(place):
                self.differences[place] = f"pointer to {ours.get(place)}, not {theirs.get(place)}"
