"""Running the user's command once, and ending every process that it started."""

import json
import re
import subprocess
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import psutil

from ckptkit.drill import fence, sandbox
from ckptkit.drill.sandbox import Orders, Report
from ckptkit.drill.stage import Stage

_POLL_SECONDS = 0.05
_LAST_LINES = 40
_WARNING = re.compile(r"CheckpointWarning: (.*)")
_DENIAL = re.compile(r"Permission denied|os error 13", re.IGNORECASE)


@dataclass
class Outcome:
    report: Report
    output: str
    """The script's error if it raised one, and else the end of what it printed."""
    warnings: list[str]
    denial: str | None = None
    """The first line of its output that tells of a denied access."""


def run_command(command: Sequence[str], stage: Stage, folder: Path, orders: Orders, timeout: float) -> Outcome:
    folder.mkdir(exist_ok=True)
    (folder / sandbox.ORDERS).write_text(json.dumps(asdict(orders)))
    environment = {**stage.environment, sandbox.VARIABLE: str(folder)}
    stopped = Path(stage.scratch.stopped)
    family: dict[psutil.Process, None] = {}
    with open(log := folder / "output.txt", "wb") as output:
        # In a session of its own, so that Ctrl-C comes here alone.
        start = partial(psutil.Popen, command, env=environment, stdin=subprocess.DEVNULL, start_new_session=True)
        process = fence.fenced(partial(start, stdout=output, stderr=output), stage.writable)
        try:
            family[process], deadline = None, time.monotonic() + timeout
            while (status := process.poll()) is None and time.monotonic() < deadline:
                _add_descendants(family)
                if (folder / sandbox.REPORT).exists() or (stopped.exists() and stopped.stat().st_size):
                    break
                time.sleep(_POLL_SECONDS)
        finally:
            _kill(family)
            process.wait()
            (folder / sandbox.ORDERS).unlink()
    last_lines, warnings, denial = deque[str](maxlen=_LAST_LINES), dict[str, None](), None
    with open(log, encoding="utf-8", errors="replace") as lines:
        for line in lines:
            last_lines.append(line)
            warnings |= dict.fromkeys(_WARNING.findall(line))
            denial = denial or (line.strip() if _DENIAL.search(line) else None)
    if stopped.exists():
        return Outcome(Report(stopped.read_text("utf-8", "replace")), "", list(warnings))
    if (error := folder / sandbox.ERROR).exists() and status:
        last_lines = deque([error.read_text("utf-8")])
    if (folder / sandbox.REPORT).exists():
        return Outcome(Report(**json.loads((folder / sandbox.REPORT).read_bytes())), "", list(warnings), denial)
    return Outcome(_explain(status, timeout, orders), "".join(last_lines), list(warnings), denial)


def _explain(status: int | None, timeout: float, orders: Orders) -> Report:
    is_resume = orders.halfway is not None
    if status is None:
        return Report(
            f"it had not trained its steps after {timeout:g} s. Does it use steps() or attach? If so, raise --timeout"
        )
    if status:
        return Report(f"it failed with exit status {status}", is_fault=is_resume)
    if is_resume:
        return Report(f"it ended before step {orders.end}", is_fault=True)
    return Report(
        f"it ended without training {orders.steps} steps under CheckpointManager.steps() or ckptkit.attach. Either it "
        "never calls steps() or attach, or it leaves that loop early (then ask for fewer --steps), or its launcher "
        "dropped the environment"
    )


def _add_descendants(family: dict[psutil.Process, None]) -> None:
    """Remember them as they come: torchrun gives each worker a session of its own, and orphans lose their parent."""
    with suppress(psutil.Error):
        family |= dict.fromkeys(next(iter(family)).children(recursive=True))


def _kill(family: dict[psutil.Process, None]) -> None:
    """Parents first, so that none starts anything new when its child dies."""
    try:
        for process in list(family):
            with suppress(psutil.Error):
                process.suspend()
                family |= dict.fromkeys(process.children(recursive=True))
    finally:  # Ctrl-C must not leave them suspended
        for process in family:
            with suppress(psutil.Error):
                process.kill()
    for process in list(family)[1:]:
        with suppress(psutil.Error):
            deadline = time.monotonic() + 10
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.01)
