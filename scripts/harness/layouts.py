"""Random ways to link the same objects. A wrong guess about an address shows only in some layouts."""

import random
from dataclasses import dataclass
from pathlib import Path

from .checks import Word, run
from .linked import Linked
from .ordering import write_order
from .suites import Program
from .toolchain import LINKERS, NO_HINTS, cc, link

PAGE = 0x4000
ADR_REACH = 1 << 20
COPY_SIZE = 1024


@dataclass(frozen=True)
class Layout:
    seed: str
    linker: str
    flags: list[str]
    copies: int
    """Equal functions that are added. Folding them frees pages, and only then does a small program's data move."""
    code: int
    """Further bytes of code."""
    constants: int
    """Further bytes of constants. With none, the program's own lie next to its code."""
    is_ordered: bool
    """Whether the linker gets an order file."""

    @staticmethod
    def choose(seed: str, program: Program) -> "Layout":
        choices = random.Random(seed)
        linker = "lld" if program.is_bitcode else choices.choice(LINKERS)
        odds = {NO_HINTS: 0.7, "-dead_strip": 0.5, "-fixup_chains": 0.5, "--icf=all": 0.2 * (linker == "lld")}
        flags = [flag for flag, chance in odds.items() if choices.random() < chance]
        near_reach = ADR_REACH - choices.randrange(2 * PAGE)
        return Layout(
            seed,
            linker,
            flags + choices.choice(([], [], ["-headerpad", hex(8 * choices.randrange(4, 1024))])),
            copies=choices.choice((0, choices.randrange(17, 50), choices.randrange(17, 50))),
            code=choices.choice((0, 4 * choices.randrange(PAGE // 4))),
            constants=choices.choice((0, 0, 0, choices.randrange(PAGE), near_reach)),
            is_ordered=choices.random() < 0.3,
        )

    def __str__(self) -> str:
        padding = f"padding {self.copies * COPY_SIZE + self.code}+{self.constants}"
        return " ".join([self.linker, *self.flags, *["-order_file"] * self.is_ordered, padding])

    def link(self, program: Program, output: Path) -> Path:
        """Leaves the map, and all that it names, beside `output`."""
        objects = list(program.objects)
        if padding := self.padding():
            output.with_name("padding.s").write_text(padding)
            objects.append(output.with_name("padding.o"))
            run(*cc(), "-c", output.with_name("padding.s"), "-o", objects[-1])
        random.Random(self.seed).shuffle(objects)
        arguments: list[Word] = [*objects, *program.libraries, *self.flags]
        if program.is_bitcode:
            arguments += ["-object_path_lto", output.with_name("lto.o")]
        link(self.linker, output, *arguments)
        if self.is_ordered:
            write_order(Linked(output), self.seed, 1, output.with_name("link-order"))
            link(self.linker, output, *arguments, "-order_file", output.with_name("link-order"))
        return output

    def padding(self) -> str:
        """Assembly that nothing calls or reads, in the form that a compiler gives it."""
        sizes = [COPY_SIZE] * self.copies + [self.code] * bool(self.code)
        parts = [padding_function(f"padding_{index}", size) for index, size in enumerate(sizes)]
        if self.constants:
            parts.append(f".const\n.no_dead_strip _padding\n_padding: .fill {self.constants}, 1, 0x5a\n")
        return "".join([*parts, ".lcomm _padding_count, 4, 2\n.subsections_via_symbols\n"]) if parts else ""


def padding_function(name: str, size: int) -> str:
    return f"""
    .p2align 2
    .no_dead_strip _{name}
_{name}:
    .cfi_startproc
L{name}_page:
    adrp x8, _padding_count@PAGE
L{name}_offset:
    add x8, x8, _padding_count@PAGEOFF
    .rept {max(size // 4 - 3, 0)}
    str w0, [x8]
    .endr
    ret
    .loh AdrpAdd L{name}_page, L{name}_offset
    .cfi_endproc
"""
