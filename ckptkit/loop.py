"""The loop behind `CheckpointManager.steps`: when to save, and when to stop."""

import math
import os
import signal
import sys
import time
from collections.abc import Callable, Generator, MutableMapping
from contextlib import suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from ckptkit.background import Background
from ckptkit.catalog.records import Checkpoint
from ckptkit.catalog.rules import whole_number
from ckptkit.errors import Preempted, logger
from ckptkit.ranks import Ranks
from ckptkit.ranks.lockstep import NO_NEWS, Lockstep, News
from ckptkit.signals import Preemption

if TYPE_CHECKING:
    from ckptkit.manager import CheckpointManager


class Schedule:
    """Every so many steps, or so much time after the last save."""

    def __init__(self, every: int | timedelta) -> None:
        self._steps, self._seconds = 0, math.inf
        if not isinstance(every, timedelta):
            self._steps = whole_number(every, "every (steps, or a timedelta)", 1)
        elif every > timedelta(0):
            self._seconds = every.total_seconds()
        else:
            raise ValueError(f"every must be positive, not {every!r}")
        self._deadline = math.inf

    def has(self, step: int) -> bool:
        return self._steps != 0 and step % self._steps == 0

    def time_is_up(self) -> bool:
        """True once, until the clock is restarted."""
        if time.monotonic() < self._deadline:
            return False
        self._deadline = math.inf
        return True

    def restart_clock(self) -> None:
        self._deadline = time.monotonic() + self._seconds


class Loop:
    def __init__(
        self,
        manager: "CheckpointManager",
        ranks: Ranks,
        background: Background,
        state: MutableMapping[str, Any],
        schedule: Schedule,
        in_background: bool,
    ) -> None:
        self.state = state
        self.requested: dict[str, float] | None = None
        """Set by the body: the metrics to save this step with."""
        self.rolled_back_to: int | None = None
        """Set by a restore in the body."""
        self._manager, self._ranks, self._background, self._schedule = manager, ranks, background, schedule
        self._save: Callable[..., Any] = manager.save_async if in_background else manager.save

    def run(self, step: int, total: int) -> Generator[int, None, Checkpoint | None]:
        """The steps after `step`. Returns the last checkpoint, if the state is still what it holds."""
        with self._ranks.call("steps") as call:
            call.require_same("the steps to run", call.gather(f"{step + 1} to {total}"))
            lockstep = self._ranks.lockstep(call, call.broadcast(os.urandom(12).hex()))
        with Preemption(self._background.abort) as preemption:
            try:
                step, news = yield from self._train(step, total, lockstep, preemption)
            except BaseException as error:
                lockstep.leave()
                if preemption.signal and isinstance(error, GeneratorExit):
                    _tell(f"{_name(preemption.signal)} came in a step that did not finish, so nothing was saved for it")
                self._background.settle()  # a generator that is being closed can't raise, so the next call does
                raise
            lockstep.finish()
            checkpoint = None if news is None else self._save_last(step)
            with self._ranks.call("steps") as call:
                number = call.broadcast(next(filter(None, call.gather(preemption.signal)), 0))
                lockstep.clear()
        if number:
            if lockstep.is_leader:
                _tell(f"stopping for {_name(number)}: step {step} is saved")
            raise Preempted(128 + number)
        return checkpoint

    def _train(
        self, step: int, total: int, lockstep: Lockstep, preemption: Preemption
    ) -> Generator[int, None, tuple[int, News | None]]:
        """Returns the step to end on, and why; None if a restore has already gone that far."""
        schedule = self._schedule
        schedule.restart_clock()
        while step < total:
            step += 1
            self.requested = self.rolled_back_to = None
            yield step
            is_wanted = self.requested is not None or schedule.has(step)
            if self.rolled_back_to is not None:
                step, is_wanted, self.requested = self.rolled_back_to, False, None
            elif step == total:
                return step, NO_NEWS
            is_due = lockstep.is_leader and not is_wanted and schedule.time_is_up()
            news = lockstep.exchange(News(preemption.signal, self._background.has_failed, is_due))
            if news.signal or news.save_failed:
                return step, news
            if is_wanted or news.save_is_due:
                self._background.join()
                if self._background.has_failed:
                    return step, news
                self._save(step, self.state, metrics=self.requested)
                schedule.restart_clock()
        return step, None

    def _save_last(self, step: int) -> Checkpoint:
        """A failed background save ends the loop, but first the work since then gets its chance."""
        try:
            self._manager.wait()
        except Exception:
            self._manager.save(step, self.state, metrics=self.requested)
            raise
        return self._manager.save(step, self.state, metrics=self.requested)


def _name(number: int) -> str:
    return signal.Signals(number).name


def _tell(message: str) -> None:
    """On stderr too, since a job's log should say why it ended even if logging is not set up."""
    logger.warning("%s", message)
    with suppress(OSError):  # the same signal may have ended the reader of a pipe
        print(f"ckptkit: {message}", file=sys.stderr)
