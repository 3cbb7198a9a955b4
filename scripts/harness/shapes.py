"""Programs of extreme shape, for showing that time grows no faster than the input."""

from collections.abc import Callable, Iterator
from pathlib import Path

from .checks import run
from .toolchain import NO_HINTS, cc, link


def pair(index: int, hints: int = 1) -> Iterator[str]:
    """x9 is not overwritten afterwards, so showing that it is dead takes a search."""
    yield f"La{index}: adrp x9, _data@PAGE\nLb{index}: add x0, x9, _data@PAGEOFF"
    yield from [f".loh AdrpAdd La{index}, Lb{index}"] * hints


def one_function(size: int) -> Iterator[str]:
    for index in range(size):
        yield f"cbz x1, Lnext{index}"
        yield from pair(index)
        yield f"Lnext{index}:"


def tiny_functions(size: int) -> Iterator[str]:
    """Each has one twin, so there is something to fold and something left."""
    for index in range(size):
        yield f"ret\n_f{index}:\nmov w1, #{index // 2}"
        yield from pair(index)


def call_chain(size: int) -> Iterator[str]:
    for index in range(size):
        yield "stp x29, x30, [sp, #-16]!\ncbz x1, 1f"
        yield from pair(index)
        yield f"1: bl _f{index}\nldp x29, x30, [sp], #16\nret\n_f{index}:"


def hints_on_one_instruction(size: int) -> Iterator[str]:
    return pair(0, hints=size)


def users_of_one_instruction(size: int) -> Iterator[str]:
    yield "Lpage: adrp x9, _data@PAGE"
    for index in range(size):
        yield f"Luse{index}: add x0, x9, _data@PAGEOFF\nstr x0, [sp]\n.loh AdrpAdd Lpage, Luse{index}"


SHAPES: dict[str, tuple[Callable[[int], Iterator[str]], int]] = {
    "one function of 20,000 pairs": (one_function, 20_000),
    "100,000 tiny functions": (tiny_functions, 100_000),
    "a chain of 20,000 calls": (call_chain, 20_000),
    "100,000 hints on one pair": (hints_on_one_instruction, 100_000),
    "20,000 hinted users of one adrp": (users_of_one_instruction, 20_000),
}


def build(name: str, divisor: int, folder: Path) -> Path:
    """Links a shape at its full size over `divisor`."""
    shape, size = SHAPES[name]
    image = folder / f"{shape.__name__}-{divisor}"
    source, compiled = image.with_suffix(".s"), image.with_suffix(".o")
    if not image.exists():
        lines = [".globl _main", ".p2align 2", "_main:", *shape(size // divisor), "ret", ".data", "_data: .quad 0"]
        source.write_text("\n".join([*lines, ".subsections_via_symbols", ""]))
        run(*cc(), "-c", source, "-o", compiled)
        link("lld", image, compiled, NO_HINTS)
    return image
