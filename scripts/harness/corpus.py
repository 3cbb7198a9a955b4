"""The real programs of scripts/corpus, and their workloads."""

import hashlib
import os
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .checks import CACHE, SCRIPTS, require, run, selected
from .toolchain import LINKERS, MACHO_RUN, map_of

PROGRAMS = ("lua", "zstd", "quickjs", "sqlite", "regex", "ripgrep")
# It has a script of its own, and only lld links it.
SMALLEST = "corpus-smallest"

# Each variant's folder in the cache, and how it is built. C flags mean nothing to ripgrep.
VARIANTS = {
    "corpus": {},
    "corpus-Oz": {"CORPUS_CFLAGS": "-Oz"},
    "corpus-chains": {"CORPUS_LDFLAGS": "-fixup_chains"},
    "corpus-frameless": {"CORPUS_CFLAGS": "-O2 -fomit-frame-pointer"},
    SMALLEST: {},
    "corpus-x86_64": {
        "CORPUS_CFLAGS": "-O1 -target x86_64-apple-macos11 -DZSTD_DISABLE_ASM",
        "CORPUS_LDFLAGS": "-arch x86_64",
    },
}
RUNNABLE = [variant for variant in VARIANTS if variant != "corpus-x86_64"]


@dataclass(frozen=True)
class Image:
    variant: str
    program: str
    linker: str
    hinted: bool = False
    """Whether the linker applied the hints."""

    @property
    def path(self) -> Path:
        return CACHE / self.variant / self.program / (self.linker if self.hinted else f"{self.linker}-nohints")

    @property
    def map(self) -> Path:
        return map_of(self.path)

    def __str__(self) -> str:
        return str(self.path.relative_to(CACHE))


def build(program: str, variant: str = "corpus") -> Path:
    """Builds a program unless it is there, and returns its folder."""
    settings = {"CORPUS": str(CACHE / variant), **VARIANTS[variant]}
    script = "build-smallest" if variant == SMALLEST else "build"
    run(SCRIPTS / "corpus" / script, program, env=settings, timeout=None)
    return CACHE / variant / program


def programs(variant: str) -> list[str]:
    return [name for name in PROGRAMS if name != "ripgrep" or "CORPUS_CFLAGS" not in VARIANTS[variant]]


def images(variant: str = "corpus", hinted: bool = False, filters: Sequence[str] = ()) -> list[Image]:
    """Every program of a variant from both linkers, built, or those whose names the filters select."""
    linkers = ("lld",) if variant == SMALLEST else LINKERS
    every = [Image(variant, program, linker, hinted) for program in programs(variant) for linker in linkers]
    chosen = [image for image in every if selected(str(image), filters)]
    for program in dict.fromkeys(image.program for image in chosen):
        build(program, variant)
    return chosen


def shipped() -> Path:
    """Downloads the released binaries unless they are there, and returns their folder."""
    return Path(run(sys.executable, SCRIPTS / "corpus/fetch-shipped", timeout=None).stdout.strip())


def workload(program: str, image: Path) -> str:
    """What `image` prints for the program's fixed work."""
    return run(SCRIPTS / "corpus/workload", program, MACHO_RUN, image).stdout


def original_output(program: str, image: Path) -> str:
    """The workload's output from an image that nothing has rewritten. It is kept between runs."""
    inputs = [image, SCRIPTS / "corpus/workload", *sorted((SCRIPTS / "corpus/workloads").iterdir())]
    key = hashlib.sha256(sys.version.encode() + b"".join(path.read_bytes() for path in inputs))
    kept = CACHE / "outputs" / f"{program}-{key.hexdigest()[:16]}"
    if not kept.exists():
        output = workload(program, image)
        # ruff ends with 1 when it has findings.
        require(f"status {int(program == 'ruff')}\n" in output, f"{image} does not run:\n{output[-500:]}")
        kept.parent.mkdir(exist_ok=True)
        with tempfile.NamedTemporaryFile("w", errors="surrogateescape", dir=kept.parent, delete=False) as file:
            file.write(output)
        os.replace(file.name, kept)
    return kept.read_text(errors="surrogateescape")


def require_same_output(program: str, before: Path, after: Path) -> None:
    wanted, found = original_output(program, before), workload(program, after)
    require(found == wanted, f"{after} gives another workload output, ending:\n{found[-500:]}")
