"""What a job needs of its run's places, and the record there of how it ended."""

import os
from collections.abc import Callable
from typing import Protocol

from ckptkit.engine.saving.background import Background
from ckptkit.errors import CheckpointError, logger
from ckptkit.ranks import exit_hooks
from ckptkit.run.notes import JobState


class Destinations(Protocol):
    """What a job asks of the places that its saves go to."""

    def catch_up(self) -> None:
        """On every rank, for a job with no step left: give each place what it lacks."""

    def await_copies(self, *, newest_only: bool, is_late: Callable[[], bool]) -> None:
        """On every rank: wait for the copies, and raise if a place lacks the newest checkpoint."""

    def seconds_per_copy(self) -> float:
        """How long a checkpoint takes to reach every place once it is saved."""

    def record_ending(self, state: JobState, error: BaseException | None = None) -> None:
        """Record where the job stands. It must wait for no other rank, and may be called as the process exits."""


class Ending:
    """One job's record in its places."""

    def __init__(self, places: Destinations, background: Background) -> None:
        self._places, self._background, self._pid = places, background, os.getpid()
        self._is_open = False
        self.was_interrupted = False
        """Whether an exception is known to have left the loop. The script may go on to catch it."""

    def record(self, state: JobState, error: BaseException | None = None) -> None:
        self.forget()
        try:
            self._places.record_ending(state, error)
        except OSError as failure:  # it must neither hide the job's own error nor cost a save
            logger.warning("could not record that the job is %s: %s", state, failure)
        if state == "running":
            self._is_open = True
            exit_hooks.finish_first(self._conclude_at_exit)

    def conclude(self, error: BaseException | None) -> None:
        """Record the end of a job that is still on record as running, given the exception under way, if any.

        A generator cannot tell a `break` from an exception. That shows when the manager closes or the process exits.
        """
        if not self._is_open or self._pid != os.getpid():
            return
        if isinstance(error, GeneratorExit) or (isinstance(error, SystemExit) and not error.code):
            error = None
        elif error is None and self.was_interrupted:
            error = CheckpointError("an exception left the loop before its last step")
        self._background.settle()
        error = error or self._background.failure
        self.record("failed" if error else "finished", error)

    def forget(self) -> None:
        """Leave the record to a later job."""
        self._is_open = False
        exit_hooks.forget(self._conclude_at_exit)

    def _conclude_at_exit(self) -> None:
        if self._pid != os.getpid():
            return
        error = exit_hooks.uncaught_error()
        if error is None and (status := exit_hooks.coming_status()):
            error = CheckpointError(f"the process left its loop, and exited with status {status}")
        self.conclude(error)
