"""Running commands and the product, and tallying cases."""

import os
import shlex
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

ROOT = Path(__file__).resolve().parents[2]
SCRIPTS = ROOT / "scripts"
CACHE = Path(os.environ.get("MACHO_OPT_CACHE", Path.home() / ".cache/macho-opt"))
MACHO_OPT = Path(os.environ.get("MACHO_OPT", ROOT / "target/release/macho-opt")).resolve()

Word = str | Path
Result = subprocess.CompletedProcess[str]
Case = TypeVar("Case")


class Failure(Exception):
    """Ends one case. The others go on."""


class Unusable(Exception):
    """Ends a case whose input cannot show anything, such as a program that fails before it is rewritten."""


def require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise Failure(otherwise)


def run(
    *command: Word,
    status: int | None = 0,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    timeout: float | None = 600,
) -> Result:
    """Runs a command, and fails the case unless it exits with `status` (None accepts any)."""
    shown = shlex.join(map(str, command))
    try:
        result = subprocess.run(
            command,
            check=False,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="surrogateescape",
            cwd=cwd,
            env={**os.environ, **(env or {})},
            timeout=timeout,
        )
    except subprocess.TimeoutExpired:
        raise Failure(f"still running after {timeout} s: {shown}") from None
    output = result.stdout[-2000:] + result.stderr[-2000:]
    require(status in (None, result.returncode), f"exit {result.returncode}, not {status}: {shown}\n{output}")
    return result


def macho_opt(*arguments: Word, status: int | None = 0, threads: int | None = None) -> Result:
    return run(MACHO_OPT, *arguments, status=status, env={"RAYON_NUM_THREADS": str(threads)} if threads else None)


def selected(name: str, filters: Iterable[str]) -> bool:
    """Whether `name` contains one of the filters. With none, every name is selected."""
    return any(word in name for word in list(filters) or [""])


def check_all(cases: Iterable[Case], check: Callable[[Case, Path], str], most_unusable: float = 0) -> None:
    """Checks the cases in parallel, prints a line for each, and exits with 1 if any failed.

    `check` gets an empty folder, which is kept if it fails, and returns a note for the line. An unusable case
    has not passed, and the run fails if more than the share `most_unusable` are.
    """

    def attempt(case: Case) -> tuple[str, str]:
        with tempfile.TemporaryDirectory(prefix="macho-opt-") as scratch:
            try:
                return "ok", f"{case!s:48} {check(case, Path(scratch))}"
            except Unusable as reason:
                return "skip", f"{case!s:48} {reason}"
            except Failure as failure:
                kept = Path(scratch).rename(f"{scratch}-failed")
                return "FAIL", f"{case}: {str(failure).replace(scratch, str(kept))}\n      files: {kept}"

    outcomes: Counter[str] = Counter()
    with ThreadPoolExecutor(int(os.environ.get("MACHO_OPT_JOBS", "0")) or os.cpu_count()) as pool:
        for outcome, line in pool.map(attempt, cases):
            print(f"{outcome:5} {line}", flush=True)
            outcomes[outcome] += 1
    allowed = int(most_unusable * outcomes.total())
    skipped = f"; {outcomes['skip']} skipped, and at most {allowed} may be" if outcomes["skip"] else ""
    print(f"{outcomes['ok']} of {outcomes.total()} passed{skipped}")
    if outcomes["FAIL"] or not outcomes["ok"] or outcomes["skip"] > allowed:
        sys.exit(1)
