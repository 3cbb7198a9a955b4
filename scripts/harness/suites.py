"""Other people's programs that check their own results, compiled for arm64 macOS with varied flags.

A program's number decides its source and its flags, so the number is all that a rerun needs.
"""

import random
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from .checks import SCRIPTS, Unusable, Word, run
from .packages import cached, crate, debian_files
from .toolchain import cc, cxx, darwin_rust, libcxx


@dataclass(frozen=True)
class Program:
    description: str
    objects: list[Path]
    libraries: tuple[Path, ...] = ()
    arguments: tuple[str, ...] = ()
    is_bitcode: bool = False
    """Only lld can link it."""


@dataclass(frozen=True)
class Suite:
    name: str
    build: Callable[[int, Path], Program]
    """Builds the program of that number, and may use the folder."""
    quick: int
    """How many programs the default run has."""
    full: int
    seconds: float = 60
    """How long a program may run before it is rewritten."""
    has_unusable: bool = False
    """Whether some of its programs do not compile, link or pass even before they are rewritten."""


LEVELS = ("-O0", "-O1", "-O2", "-O2", "-O3", "-Os", "-Oz")
CLANG_FLAGS = (
    "-g",
    "-flto",
    "-moutline",
    "-mno-global-merge",
    "-mcpu=apple-m4",
    "-fcommon",
    "-fno-inline",
    "-fno-jump-tables",
    "-fomit-frame-pointer",
    "-funroll-loops",
    "-falign-functions=32",
    "-fstack-protector-all",
    "-fasynchronous-unwind-tables",
    "-femit-dwarf-unwind=always",
    "-ftrivial-auto-var-init=pattern",
    "-mllvm=-aarch64-enable-collect-loh=false",
)


def compile_one(name: str, source: Path, compiler: list[Word], choices: random.Random, scratch: Path) -> Program:
    """Compiles at one level, with about three further flags."""
    flags = [choices.choice(LEVELS), *(flag for flag in CLANG_FLAGS if choices.random() < 0.2)]
    result = run(*compiler, *flags, "-w", "-c", source, "-o", scratch / "program.o", status=None)
    if result.returncode:
        raise Unusable(f"clang does not compile {name}")
    libraries = (libcxx(),) if source.suffix == ".C" else ()
    # csmith prints a checksum after each variable if it is given this argument, and GCC's tests read none.
    arguments = ("1",) if name == "csmith" else ()
    return Program(" ".join([name, *flags]), [scratch / "program.o"], libraries, arguments, "-flto" in flags)


def build_csmith(number: int, scratch: Path) -> Program:
    choices = random.Random(f"csmith {number}")
    shape = ["--max-funcs", str(choices.choice((1, 3, 10))), "--max-array-len-per-dim", str(choices.choice((4, 10)))]
    run("csmith", "--seed", str(number), *shape, "--output", "program.c", cwd=scratch)
    include = Path(shutil.which("csmith") or "").parents[1] / "include"
    compiler: list[Word] = [*cc(), *(f"-I{folder}" for folder in include.glob("csmith*"))]
    return compile_one("csmith", scratch / "program.c", compiler, choices, scratch)


@cache
def gcc_tests() -> list[Path]:
    """GCC's tests of generated C code and of C++ exceptions, which abort on a wrong result. They come shuffled."""
    members = "'*/testsuite/gcc.c-torture/execute/*' '*/testsuite/g++.dg/eh/*'"
    unpack = f"tar -xf usr/src/gcc-12/gcc-12*.tar.xz --strip-components=3 --wildcards {members}; rm -r usr"
    folder = debian_files("gcc-12-source", unpack)
    exceptions = (test for test in folder.glob("g++.dg/eh/*.C") if b"dg-do run" in test.read_bytes())
    tests = sorted([*folder.glob("gcc.c-torture/execute/*.c"), *exceptions])
    return random.Random("gcc").sample(tests, len(tests))


def build_gcc_test(number: int, scratch: Path) -> Program:
    source = gcc_tests()[number % len(gcc_tests())]
    dialect = [*cxx(), "-std=gnu++14"] if source.suffix == ".C" else [*cc(), "-std=gnu89", "-Wno-everything"]
    return compile_one(source.name, source, [*dialect, "-fwrapv"], random.Random(f"gcc {number}"), scratch)


# Crates whose unit tests need no other crate: version, edition and features.
CRATES = {
    "strsim": ("0.11.1", "2015", ""),
    "smallvec": ("1.15.1", "2018", "write"),
    "rustc-demangle": ("0.1.28", "2015", "std"),
    "arraydeque": ("0.5.1", "2021", "std"),
    "aho-corasick": ("1.1.4", "2021", "std"),
    "regex-syntax": ("0.8.12", "2021", "std"),
}
RUST_PROFILES = (
    "-Copt-level=3",
    "-Copt-level=0 -Cdebuginfo=1",
    "-Copt-level=z -Clto=fat -Ccodegen-units=1",
    "-Copt-level=1 -Cforce-frame-pointers=no -Coverflow-checks=yes",
)


def build_crate(number: int, _scratch: Path) -> Program:
    """Higher numbers come back to the same builds, for other links."""
    name = list(CRATES)[number % len(CRATES)]
    profile = (number + number // len(CRATES)) % len(RUST_PROFILES)
    version, edition, features = CRATES[name]

    def compile_tests(folder: Path) -> None:
        flags = ["--test", f"--edition={edition}", "--target=aarch64-apple-darwin", "--cap-lints=allow"]
        flags += [f"--crate-name={name.replace('-', '_')}", *(f'--cfg=feature="{word}"' for word in features.split())]
        flags += [f"-Clinker={SCRIPTS}/corpus/keep-inputs", "-Clinker-flavor=ld64.lld", *RUST_PROFILES[profile].split()]
        (folder / "obj").mkdir()
        settings = {"KEEP_DIR": str(folder / "obj"), "SDKROOT": str(folder)}
        run(darwin_rust() / "rustc", *flags, crate(name, version) / "src/lib.rs", cwd=folder, env=settings)

    objects = sorted((cached(f"programs/{name}-{version}-{profile}", compile_tests) / "obj").iterdir())
    return Program(f"{name} {RUST_PROFILES[profile]}", objects, arguments=("--test-threads=1",))


GOOGLETEST_SOURCES = (
    "googletest/src/gtest-all.cc",
    "googletest/test/gtest_unittest.cc",
    "googletest/test/googletest-printers-test.cc",
    "googlemock/src/gmock-all.cc",
    "googlemock/src/gmock_main.cc",
    "googlemock/test/gmock-actions_test.cc",
    "googlemock/test/gmock-spec-builders_test.cc",
)
GOOGLETEST_PROFILES = ("-O2", "-Oz -fomit-frame-pointer", "-O0")
# The last of these depends on the order of the tests. The others call what macho-run lacks, such as `regcomp`.
GOOGLETEST_LEFT_OUT = (
    "*DeathTest*",
    "*WideCString",
    "*.WillByDefaultIsMandatory",
    "*.UnsatisifiedPrerequisites",
    "*.UninterestingCallOnNaggyMockPrintsArgumentsAndReturnValue",
    "*.GetTestProperty",
    "*.GetWorksForMoveOnlyIfSet",
)


def build_googletest(number: int, _scratch: Path) -> Program:
    """Higher numbers come back to the same builds, for other links."""
    profile = number % len(GOOGLETEST_PROFILES)

    def compile_tests(folder: Path) -> None:
        root = debian_files("googletest") / "usr/src/googletest"
        includes = [f"-I{root / part / inner}" for part in ("googletest", "googlemock") for inner in (".", "include")]
        flags = ["-std=c++17", "-w", "-DGMOCK_RENAME_MAIN", *includes, *GOOGLETEST_PROFILES[profile].split()]
        for source in GOOGLETEST_SOURCES:
            run(*cxx(), *flags, "-c", root / source, cwd=folder, timeout=None)

    objects = sorted(cached(f"programs/googletest-{profile}", compile_tests).glob("*.o"))
    arguments = (f"--gtest_filter=-{':'.join(GOOGLETEST_LEFT_OUT)}", "--gtest_print_time=0")
    return Program(f"googletest {GOOGLETEST_PROFILES[profile]}", objects, (libcxx(),), arguments)


def comparable(output: str) -> str:
    """Leaves out the times that tests took, and the addresses and raw bytes that a few other tests print."""
    return re.sub(r"finished in [\d.]+s|\(\d+ ms\)|\b0x[0-9a-f]{6,}|byte object <[^>]*>", "", output)


SUITES = (
    # Unoptimised, the tests of aho-corasick take over a minute under emulation.
    Suite("crates", build_crate, quick=1, full=48, seconds=240),
    Suite("googletest", build_googletest, quick=0, full=12),
    # Some of csmith's programs never end.
    Suite("csmith", build_csmith, quick=6, full=500, seconds=3, has_unusable=True),
    Suite("gcc", build_gcc_test, quick=12, full=1663, seconds=10, has_unusable=True),
)
