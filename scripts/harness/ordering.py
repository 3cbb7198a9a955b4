"""Random order files, and whether an image follows one. Only symbols and instructions are read."""

import random
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from .checks import require
from .linked import Linked, branch_target

OUTLINED = "_OUTLINED_CODE"
B_MASK, B = 0xFC000000, 0x14000000
# A real program has few rigid functions. zstd has the most, in objects that have no hints and so may be assembly.
MOST_OUT_OF_TURN = 0.1


def unique_functions(image: Linked) -> dict[str, int]:
    """The address of each function whose name no other symbol has."""
    counts = Counter(symbol.name for symbol in image.symbols)
    own = (symbol for symbol in image.symbols if symbol.section == image.text and counts[symbol.name] == 1)
    return {symbol.name: symbol.address for symbol in own if symbol.address < image.text.end}


def write_order(image: Linked, seed: str, share: float, path: Path) -> list[str]:
    """Names that share of the functions, and at least one."""
    names = sorted(unique_functions(image))
    order = random.Random(seed).sample(names, max(1, round(share * len(names))))
    path.write_text("".join(f"{name}\n" for name in order))
    return order


@dataclass(frozen=True)
class Placement:
    named: int
    out_of_turn: int
    """Functions that came along with a neighbour, from which they cannot part."""

    @property
    def is_close(self) -> bool:
        return self.out_of_turn <= MOST_OUT_OF_TURN * self.named

    def __str__(self) -> str:
        return f"{self.named} named, {self.out_of_turn} out of turn"


def require_order(before: Linked, after: Linked, order: list[str], rigid: list[range]) -> Placement:
    """The named functions come first and in order. Only `rigid` old code may keep its neighbours beside it."""
    old, new = unique_functions(before), unique_functions(after)
    require(all(name in new for name in order), "a function has lost its symbol")
    starts = sorted({address for name, address in new.items() if not name.startswith(OUTLINED)})
    is_start, ranks = set(starts), dict[int, int]()
    for name in order:
        word = after.word(new[name])
        # A folded function's code is its survivor's, which therefore goes just before the thunk.
        if word & B_MASK == B != before.word(old[name]) & B_MASK and branch_target(word, new[name]) in is_start:
            ranks.setdefault(branch_target(word, new[name]) or 0, len(ranks))
        ranks.setdefault(new[name], len(ranks))

    by_old_address = sorted(old.keys() & new.keys(), key=lambda name: (old[name], new[name]))
    held = {name for name, address in old.items() if any(address in block for block in rigid)}
    neighbours = {(new[one], new[other]) for one, other in pairwise(by_old_address) if one in held or other in held}
    blocks = [[starts[0]]]
    for previous, start in pairwise(starts):
        if (previous, start) not in neighbours:
            blocks.append([])
        blocks[-1].append(start)
    unnamed = len(ranks)
    first_ranks = [min(ranks.get(start, unnamed) for start in block) for block in blocks]
    for block, (earlier, later) in zip(blocks[1:], pairwise(first_ranks), strict=True):
        require(earlier <= later, f"{after.name_of(block[0])} is named earlier than the function before it")

    last_named = max(ranks)
    steps = (
        (ranks.get(one, unnamed), ranks.get(other, unnamed)) for one, other in pairwise(starts) if one < last_named
    )
    return Placement(len(ranks), sum(earlier > later or earlier == unnamed for earlier, later in steps))
