"""Wall time and peak memory of commands, and of the library calls behind them."""

import os
import shlex
import statistics
import subprocess
import tempfile
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from .checks import MACHO_OPT, Word, require, run

Command = tuple[Word, ...]
LIBRARY = MACHO_OPT.parent / "examples/time-library"
"""Built from examples/time-library.rs."""
SECONDS_PER_JOB = 0.4
TIME_LIMIT = ("timeout", "30")
"""For a job's first run. Exit status 124 says that it was reached."""


@dataclass(frozen=True)
class Job:
    """Commands that run one after another."""

    name: str
    commands: tuple[Command, ...]
    output: Path
    """Deleted before each run: replacing a file costs more than creating one."""
    status: int = 0


def run_once(job: Job, threads: int, prefix: Command = ()) -> float:
    job.output.unlink(missing_ok=True)
    settings = {**os.environ, "RAYON_NUM_THREADS": str(threads)}
    start = time.perf_counter()
    for command in job.commands:
        result = subprocess.run(
            prefix + command, check=False, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, env=settings
        )
        if result.returncode != job.status:
            require(False, f"exit {result.returncode}: {shlex.join(map(str, command[:6]))}: {result.stderr[-300:]!r}")
    return time.perf_counter() - start


@cache
def peak_memory(job: Job) -> int:
    """In bytes. GNU time measures it, since a child of Python starts with Python's own peak."""
    with tempfile.NamedTemporaryFile("r") as log:
        run_once(job, 2, ("time", "--quiet", "--append", "--format=%M", f"--output={log.name}", *TIME_LIMIT))
        return 1024 * max(map(int, log.read().split()))


@cache
def seconds(job: Job, threads: int = 2) -> float:
    """The median of at least three runs, or of one if it is long, after one to warm the caches."""
    peak_memory(job)
    times = [run_once(job, threads)]
    while times[0] < 2 and (len(times) < 3 or sum(times) < SECONDS_PER_JOB):
        times.append(run_once(job, threads))
    return statistics.median(times)


def library_seconds(job: Job) -> float:
    """The same work as a job of ours, as a call in a running process, on two threads."""
    (_, *arguments), *_ = job.commands
    return float(run(LIBRARY, *arguments, env={"RAYON_NUM_THREADS": "2"}).stdout)
