"""Counting the bytes of long work, and showing them as a bar."""

import sys
import threading
import time
from collections.abc import Callable
from typing import Any

QUIET_SECONDS = 1.0


class Meter:
    """A count of bytes that threads may share. Its bar appears on stderr once the work has proved long.

    shown: None for a bar on a terminal only.
    on_advance: called by the working thread, which it may stop by raising.
    """

    def __init__(
        self,
        label: str = "",
        shown: bool | None = False,
        on_advance: Callable[[], None] = lambda: None,
        *,
        counts_bytes: bool = True,
    ) -> None:
        self._counts_bytes = counts_bytes
        self._label, self._shown, self._on_advance = label, shown, on_advance
        self.total = self.done = 0
        self._quiet_until = time.monotonic() + QUIET_SECONDS
        self._counting = threading.Lock()
        self._bar: Any = None
        if shown is None:
            self._shown = _is_terminal()

    def expect(self, size: int) -> None:
        with self._counting:
            self.total += size

    def advance(self, size: int = 0) -> None:
        self._on_advance()
        with self._counting:
            self.done += size
            if not self._shown:
                return
            if self._bar is None and time.monotonic() >= self._quiet_until:
                self._bar = _new_bar(self._counts_bytes)
                self._bar.add_task(self._label, completed=self.done, total=self.total or None)
                self._bar.start()
            elif self._bar is not None:
                self._bar.update(self._bar.task_ids[0], completed=self.done, total=self.total or None)

    def follow(self, other: "Meter") -> None:
        """Show what another thread's meter has counted."""
        self.total, self.done = other.total, other.done
        self.advance()

    def __enter__(self) -> "Meter":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.stop()


def size_text(count: int) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} B"


def _is_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # replaced by a bare writer, or closed
        return False


def _new_bar(counts_bytes: bool) -> Any:
    from rich import console, progress  # here, since most work is too short to pay for the import

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn() if counts_bytes else progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True, force_terminal=True),
        transient=True,
        redirect_stdout=False,
    )
