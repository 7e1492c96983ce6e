"""When a loop saves, and when it must stop for its deadline. All times come from the clock that it is given."""

import math
import statistics
from collections import deque
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Literal

from ckptkit.errors import logger
from ckptkit.run.rules import whole_number

Clock = Callable[[], float]
Interval = int | timedelta | Literal["auto"]

_SHARE_OF_TIME = 0.01
_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 60.0, 1800.0
_DURATIONS_PER_INTERVAL = 10
_SAFETY_FACTOR = 1.5
_SAVES_REMEMBERED = 5


class Schedule:
    """Every so many steps, so much time after the last save, or as often as costs about 1% of the run's time."""

    def __init__(self, every: Interval, clock: Clock) -> None:
        self._clock, self._is_automatic = clock, isinstance(every, str) and every == "auto"
        self._steps, self._seconds = 0, _SHORTEST_INTERVAL if self._is_automatic else math.inf
        if isinstance(every, timedelta):
            if every <= timedelta(0):
                raise ValueError(f"every must be positive, not {every!r}")
            self._seconds = every.total_seconds()
        elif not self._is_automatic:
            self._steps = whole_number(every, 'every (steps, a timedelta or "auto")', 1)
        self.stalls: deque[float] = deque(maxlen=_SAVES_REMEMBERED)
        """The seconds for which the latest saves kept training waiting."""
        self.durations: deque[float] = deque(maxlen=_SAVES_REMEMBERED)
        """The seconds that the latest saves took until they were durable."""
        self._counted_from = math.inf
        self._announced = math.inf

    def falls_between(self, before: int, step: int) -> bool:
        """Whether a save by steps is due after `before`, up to and including `step`."""
        return self._steps != 0 and step // self._steps > before // self._steps

    def saves_between(self, step: int, total: int) -> float:
        """How many saves follow `step`, the last step's included. Infinite if they go by time."""
        return (total - 1) // self._steps - step // self._steps + 1 if self._steps else math.inf

    def restart_clock(self) -> None:
        self._counted_from = self._clock()

    def time_is_up(self) -> bool:
        """Whether a save by time is due. It says so once, until the clock is restarted."""
        if self._clock() < self._counted_from + self._seconds:
            return False
        self._counted_from = math.inf
        return True

    def note_save(self, stall: float, duration: float, *, announce: bool) -> None:
        """Take in what a save has cost, once it is durable. Any thread may call this."""
        self.stalls.append(stall)
        self.durations.append(duration)
        if not self._is_automatic:
            return
        usual_stall, usual_duration = statistics.median_low(self.stalls), statistics.median_high(self.durations)
        affordable = min(max(usual_stall / _SHARE_OF_TIME, _SHORTEST_INTERVAL), _LONGEST_INTERVAL)
        self._seconds = max(affordable, _DURATIONS_PER_INTERVAL * usual_duration)
        if announce and not 0.8 < self._seconds / self._announced < 1.25:
            self._announced = self._seconds
            message = "saving every %.0f s: a save stalls training for %.2f s and takes %.2f s in all"
            logger.info(message, self._seconds, usual_stall, usual_duration)


class Deadline:
    """The time by which the last save must be safe. It measures the steps, to stop early enough."""

    def __init__(self, until: datetime | timedelta | None, clock: Clock) -> None:
        if not isinstance(until, datetime | timedelta | None):
            raise TypeError(f"until must be a datetime, or a timedelta from now, not {until!r}")
        span = until - datetime.now(until.tzinfo) if isinstance(until, datetime) else until
        self._clock, self._step_began = clock, clock()
        self._end = math.inf if span is None else clock() + span.total_seconds()
        self._halfway = (clock() + self._end) / 2
        self._longest_step = self._last_step = 0.0
        self._is_first_step = True

    @property
    def is_set(self) -> bool:
        return self._end != math.inf

    def seconds_left(self) -> float:
        return self._end - self._clock()

    def begin_step(self) -> None:
        self._step_began = self._clock()

    def end_step(self) -> None:
        self._last_step = self._clock() - self._step_began
        # The longest, since some steps also evaluate. Only not the first, which may compile.
        self._longest_step = 0.0 if self._is_first_step else max(self._longest_step, self._last_step)
        self._is_first_step = False

    def is_near(self, steps_to_come: int, seconds_to_save: float) -> bool:
        """After a step: whether so many more steps, and then the last save, might not fit."""
        seconds_per_step = max(self._longest_step, self._last_step)
        return self.seconds_left() <= _SAFETY_FACTOR * (steps_to_come * seconds_per_step + seconds_to_save)

    def passes_halfway(self) -> bool:
        """Whether half of the time has gone. It says so only once."""
        if self._clock() < self._halfway:
            return False
        self._halfway = math.inf
        return True
