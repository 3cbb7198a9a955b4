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
    for index in range(size):
        yield f"ret\n_f{index}:"
        yield from pair(index)


def call_chain(size: int) -> Iterator[str]:
    for index in range(size):
        yield "stp x29, x30, [sp, #-16]!\ncbz x1, 1f"
        yield from pair(index)
        yield f"1: bl _f{index}\nldp x29, x30, [sp], #16\nret\n_f{index}:"


def hints_on_one_instruction(size: int) -> Iterator[str]:
    return pair(0, hints=size)


SHAPES: dict[str, Callable[[int], Iterator[str]]] = {
    "one function": one_function,
    "tiny functions": tiny_functions,
    "call chain": call_chain,
    "hints on one instruction": hints_on_one_instruction,
}


def build(shape: str, size: int, folder: Path) -> Path:
    image = folder / f"{shape.replace(' ', '-')}-{size}"
    source, compiled = image.with_suffix(".s"), image.with_suffix(".o")
    if not image.exists():
        lines = [".globl _main", ".p2align 2", "_main:", *SHAPES[shape](size), "ret", ".data", "_data: .quad 0"]
        source.write_text("\n".join([*lines, ".subsections_via_symbols", ""]))
        run(*cc(), "-c", source, "-o", compiled)
        link("lld", image, compiled, NO_HINTS)
    return image
