"""Environments in which build tools find what they would on a Mac."""

import os
import shlex
import shutil
from pathlib import Path

from . import toolchain
from .checks import MACHO_OPT


def like_a_mac(scratch: Path) -> dict[str, str]:
    """An environment in which `macho-opt`, `cc`, `ld` and `dsymutil` are what a Mac would have."""
    tools, sdk = scratch / "bin", scratch / "sdk"
    tools.mkdir()
    (sdk / "usr/lib").mkdir(parents=True)
    # The stand-in SDK has no libc, libm or libiconv apart from libSystem.
    system = next(word[2:] for word in toolchain.ld("lld") if word.startswith("-L"))
    for name in ("System", "c", "m", "iconv"):
        (sdk / f"usr/lib/lib{name}.tbd").symlink_to(Path(system) / "libSystem.tbd")
    programs = {
        "macho-opt": str(MACHO_OPT),
        "dsymutil": "dsymutil-22",
        "lipo": "llvm-lipo-22",
        "ld64.lld": "ld64.lld-22",
    }
    for name, program in programs.items():
        (tools / name).symlink_to(str(shutil.which(program)))
    driver = [*toolchain.cc(), "-isysroot", str(sdk), "-fuse-ld=lld", f"-B{tools}", "-mlinker-version=956"]
    (tools / "apple-cc").write_text(f'#!/bin/sh\nexec {shlex.join(driver)} -Qunused-arguments "$@"\n')
    (tools / "apple-cc").chmod(0o755)
    return {"PATH": f"{tools}:{os.environ['PATH']}", "SDKROOT": str(sdk)}


def cargo_settings(project: Path, scratch: Path) -> dict[str, str]:
    rust = toolchain.darwin_rust()
    settings = like_a_mac(scratch) | {"RUSTC": str(rust / "rustc"), "CARGO": str(rust / "cargo")}
    # On a Mac the default, `cc`, would do.
    return settings | {"MACHO_OPT_LINKER": "apple-cc", "CARGO_TARGET_DIR": str(project / "target")}
