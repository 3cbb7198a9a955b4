"""Compiling, linking and running arm64 macOS programs, with the tools of macho-run/toolchain.sh."""

import threading
from functools import cache
from pathlib import Path

from .checks import SCRIPTS, Result, Word, run

MACHO_RUN = SCRIPTS / "macho-run/macho-run"
LINKERS = ("lld", "ld64")
NO_HINTS = "-ignore_optimization_hints"
_installing = threading.Lock()


@cache
def _words(expression: str) -> list[str]:
    script = f'set -e; source "$0"; use_darwin_toolchain; printf "%s\\n" {expression}'
    with _installing:
        return run("bash", "-c", script, SCRIPTS / "macho-run/toolchain.sh", timeout=None).stdout.splitlines()


def cc() -> list[str]:
    return _words('"${darwin_cc[@]}"')


def cxx() -> list[str]:
    return _words('"${darwin_cxx[@]}"')


def linker_program(linker: str) -> str:
    return _words('"${darwin_ld[0]}"' if linker == "lld" else '"$(apple_linker)"')[0]


def darwin_rust() -> Path:
    """The bin folder of a Rust that can compile for Apple silicon."""
    return Path(_words('"$(darwin_rust)"')[0])


def swift() -> Path:
    """The folder that holds Swift's `frontend` and the stubs of its runtime."""
    return Path(_words('"$(use_swift_toolchain && echo "$swift")"')[0])


def ld(linker: str) -> list[str]:
    """The start of a command that links against libSystem with "lld" or "ld64", and signs."""
    return [linker_program(linker), *_words('"${darwin_ld[@]:1}"'), "-w", "-adhoc_codesign"]


@cache
def libcxx() -> Path:
    return Path(run(MACHO_RUN, "--build", timeout=None).stdout.strip()) / "libc++.1.dylib"


def libsystem() -> Path:
    return Path(next(word[2:] for word in ld("lld") if word.startswith("-L"))) / "libSystem.tbd"


def map_of(image: Path) -> Path:
    return image.with_name(f"{image.name}.map")


def link(linker: str, output: Path, *arguments: Word) -> Path:
    """Links `output`, and writes its map where `map_of` says."""
    run(*ld(linker), *arguments, "-o", output, "-map", map_of(output))
    return output


def strip(image: Path, output: Path) -> Path:
    """Writes a copy with no local symbols, signed again."""
    run("llvm-strip-22", image, "-o", output)
    return output


def execute(image: Path, *arguments: Word, status: int | None = 0, timeout: float = 60) -> Result:
    """Runs a program: natively on a Mac, and elsewhere under emulation."""
    libcxx()  # builds the loader outside the time limit
    return run(MACHO_RUN, image, *arguments, status=status, timeout=timeout)
