"""The cases of testdata/hazards, linked as their header lines ask."""

import hashlib
import json
import re
import shlex
import struct
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from . import macho
from .checks import CACHE, ROOT, Word, macho_opt, require, run, selected
from .toolchain import LINKERS, NO_HINTS, cc, libcxx, link, map_of

SOURCES = ROOT / "testdata/hazards"
FOLDER = CACHE / "hazards"


def header(source: Path, name: str) -> str:
    """The value of a `// name: value` line, or nothing."""
    found = re.search(rf"^// {name}: (.*)$", source.read_text(), re.MULTILINE)
    return found[1] if found else ""


def refusals(source: Path, linker: str) -> dict[str, str]:
    """The cause for each way of shrinking that a case's header says is refused. It must shrink in all others."""
    entries = re.findall(r"([\w-]+)(?:/(\w+))?(?:=(\S+))?", header(source, "shrink-refuses"))
    return {way: cause or header(source, "refusal") for way, only, cause in entries if only in ("", linker)}


def require_refusal(cause: str, *arguments: Word) -> str:
    """`shrink` must refuse for this cause: a wrong flag gives the same exit status. Returns the message."""
    report = json.loads(macho_opt("shrink", *arguments, "--json", status=2).stdout)
    require(report.get("refusal") == cause, f"the refusal should be for `{cause}`: {report}")
    return str(report["error"])


@dataclass(frozen=True)
class Hazard:
    source: Path
    linker: str

    @property
    def folder(self) -> Path:
        """Named after the source's text too, so that an edit is followed by a rebuild."""
        return FOLDER / f"{self.source.stem}-{hashlib.sha256(self.source.read_bytes()).hexdigest()[:8]}"

    @property
    def path(self) -> Path:
        """The image linked with its hints ignored."""
        return self.folder / f"{self.linker}-nohints"

    @property
    def hinted(self) -> Path:
        """The image in which the linker applied the hints, true or false."""
        return self.folder / self.linker

    @property
    def map(self) -> Path:
        return map_of(self.path)

    def __str__(self) -> str:
        return f"{self.source.stem}/{self.linker}"


def assemble(source: Path, output: Path) -> None:
    run(*cc(), "-c", source, "-o", output)
    retags = {int(old): int(new) for old, new in re.findall(r"(\d+)=(\d+)", header(source, "retag-hints"))}
    if retags:
        output.write_bytes(retag_hints(output.read_bytes(), retags))


def retag_hints(data: bytes, retags: dict[int, int]) -> bytes:
    """A hint is a kind, a count, and that many addresses, all in ULEB128."""
    (command,) = macho.commands(data, macho.LC_LINKER_OPTIMIZATION_HINT)
    start, size = struct.unpack_from("<II", data, command.start + 8)
    numbers = list(re.finditer(rb"[\x80-\xff]*[\x00-\x7f]", data[start : start + size]))
    edited = bytearray(data)
    while numbers and (kind := numbers[0][0][0]):
        edited[start + numbers[0].start()] = retags.get(kind, kind)
        del numbers[: 2 + numbers[1][0][0]]
    return bytes(edited)


def link_flags(source: Path) -> list[str]:
    return [str(libcxx()) if flag == "-lc++" else flag for flag in shlex.split(header(source, "link"))]


def _build(source: Path) -> list[Hazard]:
    cases = [Hazard(source, linker) for linker in LINKERS]
    folder = cases[0].folder
    if not (folder / "built").exists():
        folder.mkdir(parents=True, exist_ok=True)
        assemble(source, folder / "case.o")
        for case in cases:
            link(case.linker, case.path, folder / "case.o", *link_flags(source), NO_HINTS)
            link(case.linker, case.hinted, folder / "case.o", *link_flags(source))
        (folder / "built").touch()
    return cases


def hazards(filters: Sequence[str] = (), large: bool = False) -> list[Hazard]:
    """Every case from each linker, built, or those whose names the filters select."""
    sources = [source for source in sorted(SOURCES.glob("*.s")) if selected(source.stem, filters)]
    sources = [source for source in sources if large or not header(source, "large")]
    with ThreadPoolExecutor() as pool:
        return [case for cases in pool.map(_build, sources) for case in cases]
