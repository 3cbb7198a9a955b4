"""Sources and tools from the package registries, each put into the cache once."""

import fcntl
import importlib
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .checks import CACHE, run


def cached(name: str, fill: Callable[[Path], object]) -> Path:
    """A folder of the cache, which `fill` has filled. Other threads and processes wait for the one that does it."""
    folder = CACHE / name
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_name(f"{folder.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "installed").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            fill(folder)
            (folder / "installed").touch()
    return folder


def python_tools(*pins: str) -> Path:
    """The bin folder of a virtual environment that has these packages."""

    def install(venv: Path) -> None:
        run(sys.executable, "-m", "venv", venv)
        run(venv / "bin/pip", "install", "--quiet", *pins)

    return cached("run/" + "-".join(pins).replace("==", "-"), install) / "bin"


def python_module(name: str, *pins: str) -> Any:
    """Imports a module from the environment of `python_tools`."""
    (site,) = python_tools(*pins).parent.glob("lib/python*/site-packages")
    if str(site) not in sys.path:
        sys.path.append(str(site))
    return importlib.import_module(name)


def crate(name: str, version: str) -> Path:
    """The sources of a crate."""
    home = Path(os.environ.get("CARGO_HOME", Path.home() / ".cargo"))
    pattern = f"registry/src/*/{name}-{version}"
    if not any(home.glob(pattern)):
        run("cargo", "info", "--quiet", f"{name}@{version}", cwd=Path("/"))
    return next(home.glob(pattern))


def debian_files(package: str, afterwards: str = "") -> Path:
    """The files of a Debian package, which is not installed. The shell command `afterwards` runs among them."""

    def download(folder: Path) -> None:
        script = f"apt-get download -qq {package}; dpkg-deb -x ./*.deb .; rm ./*.deb; {afterwards}"
        run("bash", "-ec", script, cwd=folder, timeout=None)

    return cached(f"sources/{package}", download)
