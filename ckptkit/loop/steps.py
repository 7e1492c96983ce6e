"""The loop behind `CheckpointManager.steps`. It is handed the ways to save and to resume."""

import os
import signal
import sys
from collections.abc import Callable, Generator, Iterator, MutableMapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ckptkit.access import RunAccess
from ckptkit.catalog.records import Checkpoint
from ckptkit.errors import CheckpointError, NoCheckpointError, Preempted, logger, warn
from ckptkit.holdings import Origin
from ckptkit.loop.gradients import GradientWatch
from ckptkit.loop.schedule import Clock, Deadline, Schedule
from ckptkit.loop.signals import Preemption
from ckptkit.loop.slips import BetweenLoops, StateDictCopies
from ckptkit.ranks.lockstep import NO_NEWS, Lockstep, News
from ckptkit.saving.room import Forecast, Outlook
from ckptkit.saving.saver import Saver

OUT_OF_TIME = 124
"""The exit status at the deadline, as with the `timeout` command."""

State = MutableMapping[str, Any]


@dataclass(frozen=True)
class LoopSettings:
    total: int
    schedule: Schedule
    deadline: Deadline
    in_background: bool
    clock: Clock


@dataclass
class Body:
    """What the body of one step has asked for."""

    metrics: dict[str, float] | None = None
    """Not None if the step is to be saved."""
    stops: bool = False
    pins: bool = False
    rolled_back_to: int | None = None


class Loop:
    """One loop of `steps`, from its restore to its last save.

    `restore` takes the state and a checkpoint, or None for the newest good one.
    """

    def __init__(
        self,
        state: State,
        settings: LoopSettings,
        access: RunAccess,
        saver: Saver,
        restore: Callable[[State, Checkpoint | None], Checkpoint | None],
        slips: BetweenLoops,
    ) -> None:
        self.state = state
        self.step = 0
        self.body: Body | None = None
        """None unless a step's body is running."""
        self.preemption = Preemption(saver.background.abort, access.ranks.timeout)
        self._settings, self._access, self._saver, self._restore = settings, access, saver, restore
        self._lockstep = Lockstep()
        self._gradients = GradientWatch({})
        self._has_warned_of_gradients = False
        self._slips, self._copies = slips, StateDictCopies({})

    def run(self) -> Generator[int, None, None]:
        settings, ranks, holdings = self._settings, self._access.ranks, self._access.holdings
        self.step = self._resume()
        if self.step >= settings.total:
            self._saver.catch_up_mirror()
            return
        outlook = Outlook(settings.total, settings.schedule.saves_between(self.step, settings.total))
        forecast = self._saver.preflight(self.step + 1, self.state, outlook)
        with ranks.call("steps") as call:
            call.require_same("the steps to run", call.gather(f"{self.step + 1} to {settings.total}"))
            nonce, is_too_late = call.broadcast([os.urandom(12).hex(), settings.deadline.seconds_left() <= 0])
        self._lockstep = ranks.lockstep(call, nonce)
        if is_too_late:
            self._stop(OUT_OF_TIME, "no step was trained")
        holdings.note_trained(self.state)
        self._copies = StateDictCopies(self.state)
        with self.preemption, GradientWatch(self.state) as self._gradients:
            try:
                news = yield from self._train(forecast if settings.in_background and outlook.saves > 1 else None)
            except BaseException as error:
                self._leave_early(error)
                raise
            body, self.body = self.body or Body(), None
            self._lockstep.finish()
            if news is not None:
                holdings.note(self.state, Origin(self._save_last(body), list(self.state)))
                self._slips.note_end(self.state, self.step, is_saved=True)
            with ranks.call("steps") as call:
                statuses = call.gather(self._exit_status() or (news or NO_NEWS).exit_status)
                status = call.broadcast(next(filter(None, statuses), 0))
                self._lockstep.clear()
            self._await_mirror(is_preempted=bool(status))
        if status:
            self._stop(status, f"step {self.step} is saved")

    def _resume(self) -> int:
        """Restore the state unless it already holds the run, and return the step that it stands at."""
        self._saver.background.wait()
        self._access.holdings.note_placeholders(self.state)
        start = self._access.holdings.start_of_loop(self.state)
        with self._access.ranks.call("steps") as call:
            needs_restore = call.on_any_rank(start.needs_restore)
        if not needs_restore and start.warning:
            warn(start.warning)
        changed = None if needs_restore else self._slips.changed_weights(self.state, start.checkpoint)
        checkpoint = self._restore_from(start.checkpoint) if needs_restore else start.checkpoint
        never_saved = None if checkpoint else self._slips.unsaved_training(self.state)
        for message in filter(None, [changed, never_saved, self._slips.stale_optimizer(self.state)]):
            warn(message)
        return checkpoint.step if checkpoint else 0

    def _restore_from(self, checkpoint: Checkpoint | None) -> Checkpoint | None:
        try:
            return self._restore(self.state, checkpoint)
        except NoCheckpointError as error:
            if checkpoint is not None:
                error.args = (f"{error}. This manager's run stood there. To start afresh, make a new manager.",)
            raise

    def _train(self, forecast: Forecast | None) -> Generator[int, None, News | None]:
        """Yield the steps. Returns why the last one ends the loop; None if a restore has already gone that far."""
        settings, background = self._settings, self._saver.background
        schedule = settings.schedule
        schedule.restart_clock()
        while self.step < settings.total:
            self.step += 1
            self.body = body = Body()
            self._saver.last_step_begun = None
            if settings.deadline.is_set:
                settings.deadline.begin_step()
            yield self.step
            self._gradients.end_step()
            is_wanted = body.metrics is not None or schedule.has(self.step)
            if body.rolled_back_to is not None:
                self.step, is_wanted, body.metrics = body.rolled_back_to, False, None
                self._access.holdings.note_trained(self.state)
            elif self.step == settings.total:
                return NO_NEWS
            if body.stops:
                return NO_NEWS
            news = self._lockstep.exchange(self._own_news(is_wanted))
            if news.exit_status or news.save_failed:
                return news
            if is_wanted or news.save_is_due:
                began = settings.clock()
                background.join()
                if background.has_failed:
                    return news
                self._save(body, began)
            elif forecast is not None:
                self._saver.prepare_buffer(forecast)
            forecast = None
        return None

    def _own_news(self, is_wanted: bool) -> News:
        schedule, deadline, status = self._settings.schedule, self._settings.deadline, self._exit_status()
        is_due = False
        if self._lockstep.is_leader:
            is_due = not is_wanted and schedule.time_is_up()
            if deadline.is_set:
                # The last save may have to wait for one in flight. Other ranks hear of the stop one step later.
                mirror = self._access.mirror
                seconds_to_save = 2 * (
                    max(schedule.durations, default=0.0) + (mirror.keeper.seconds_per_copy() if mirror else 0)
                )
                status = status or OUT_OF_TIME * deadline.is_near(1 + self._lockstep.delay, seconds_to_save)
                # Without one save behind it, the loop could not know how long the last one takes.
                is_due = is_due or (not is_wanted and deadline.passes_halfway() and not schedule.durations)
        return News(status, self._saver.background.has_failed, is_due)

    def _exit_status(self) -> int:
        number = self.preemption.take_up()
        return number and 128 + number

    def _save(self, body: Body, began: float) -> None:
        schedule, clock, announce = self._settings.schedule, self._settings.clock, self._lockstep.is_leader

        def note_cost(future: Future[Checkpoint] | None = None) -> None:
            schedule.note_save(stall, clock() - started, announce=announce)

        self._warn_of_what_is_lost()
        started = clock()
        if self._settings.in_background:
            future = self._saver.save_async(self.step, self.state, body.metrics, pin=body.pins)
            stall = clock() - began
            future.add_done_callback(note_cost)
        else:
            self._saver.save(self.step, self.state, body.metrics, pin=body.pins)
            stall = clock() - began
            note_cost()
        schedule.restart_clock()

    def _save_last(self, body: Body) -> Checkpoint:
        """Save the loop's last step, in the foreground.

        A failed background save ends the loop, but first the work since then gets its chance.
        """
        try:
            self._saver.background.wait()
        except Exception:
            self._saver.save(self.step, self.state, body.metrics, pin=body.pins)
            raise
        checkpoint = self._saver.save(self.step, self.state, body.metrics, pin=body.pins)
        self._warn_of_what_is_lost()
        return checkpoint

    def _await_mirror(self, *, is_preempted: bool) -> None:
        try:
            self._saver.await_mirror(
                newest_only=is_preempted, is_late=lambda: self._settings.deadline.seconds_left() <= 0
            )
        except (OSError, CheckpointError) as error:
            if not is_preempted:
                raise
            warn(f"step {self.step} is saved, but not in the mirror: {error}")

    def _warn_of_what_is_lost(self) -> None:
        if message := self._copies.never_renewed():
            warn(message)
        if not self._has_warned_of_gradients and (optimizer := self._gradients.waiting_optimizer()):
            self._has_warned_of_gradients = True
            warn(
                f"step {self.step} is saved while gradients wait for {optimizer}, which has not used them. "
                "Gradients are not saved, so a resume from there differs. Let each step of steps() run all the "
                "micro-batches of one optimizer step."
            )

    def _leave_early(self, error: BaseException) -> None:
        """The body broke or raised, which a generator can't tell apart; or a save failed."""
        body, self.body = self.body, None
        if self.preemption.is_in_child:
            return
        self._lockstep.leave()
        self._slips.note_end(self.state, self.step, is_saved=False)
        self._saver.background.settle()  # a generator that is being closed can't raise, so the next call does
        if not isinstance(error, GeneratorExit) or body is None:
            return
        if number := self.preemption.signal:
            _tell(f"{signal.Signals(number).name} came in a step that did not finish, so nothing was saved for it")
        is_saved = self._saver.last_step_begun == self.step or body.rolled_back_to is not None
        is_last = self.step == self._settings.total
        if not is_saved and (is_last or body.metrics is not None or body.stops):
            which = "its last" if is_last else "whose save was requested"
            warn(
                f"steps() was left in step {self.step}, {which}, and that step was not saved. A step is saved when the "
                "loop asks for the next one: call request_stop() in place of break, and put steps() first in a zip()."
            )

    def _stop(self, status: int, outcome: str) -> None:
        if self._lockstep.is_leader:
            cause = "the deadline" if status == OUT_OF_TIME else signal.Signals(status - 128).name
            _tell(f"stopping for {cause}: {outcome}")
        raise Preempted(status)


class Steps(Iterator[int]):
    """The iterator that `steps` returns. When it ends, a signal that no step took up goes to the earlier handler."""

    def __init__(self, loop: Loop, on_start: Callable[[Loop], None]) -> None:
        def run() -> Generator[int, None, None]:
            on_start(loop)
            yield from loop.run()

        self._generator, self._preemption = run(), loop.preemption

    def __next__(self) -> int:
        try:
            return next(self._generator)
        except StopIteration:
            self._preemption.pass_on()
            raise

    def close(self) -> None:
        try:
            self._generator.close()
        finally:
            self._preemption.pass_on()

    def __del__(self) -> None:
        try:
            self._generator.close()
        finally:
            self._pending_error = self._preemption.pass_on_from_finalizer()


def _tell(message: str) -> None:
    """Log a message, and print it on stderr: a job's log should say why it ended even if logging is not set up."""
    logger.warning("%s", message)
    with suppress(OSError):  # the same signal may have ended the reader of a pipe
        print(f"ckptkit: {message}", file=sys.stderr)
