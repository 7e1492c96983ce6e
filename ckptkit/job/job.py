"""One training job, whoever runs its loop: when it saves, when it stops, and how its ranks agree on both."""

import os
import signal
from collections.abc import Callable, Mapping, MutableMapping
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, NoReturn, Protocol, TypeVar

from ckptkit.engine.holdings import EndedLoop, Holdings
from ckptkit.engine.saving.background import Background
from ckptkit.engine.saving.room import Outlook
from ckptkit.errors import CheckpointError, DirectoryInUseError, NoCheckpointError, Preempted, RankError, tell, warn
from ckptkit.job import workers
from ckptkit.job.ending import Destinations, Ending
from ckptkit.job.schedule import Clock, Deadline, Schedule
from ckptkit.job.signals import Preemption, foremost
from ckptkit.job.slips import KnownOptimizers, StateDictCopies
from ckptkit.ranks import Ranks, exit_hooks
from ckptkit.ranks.lockstep import Lockstep, News
from ckptkit.run.records import Checkpoint
from ckptkit.state.gradients import saving_without_those_out_of_reach

OUT_OF_TIME = 124
"""The exit status at the deadline, as with the `timeout` command."""

T = TypeVar("T")
State = MutableMapping[str, Any]
Metrics = Mapping[str, float] | None


class Saves(Protocol):
    """A job's way to save. Every rank makes each call."""

    background: Background
    last_step_begun: int | None
    """The step of the latest save, whoever asked for it."""

    def preflight(self, step: int, state: State, outlook: Outlook) -> Any:
        """Raise what would make the saves fail. What it returns goes to `prepare_buffer`."""

    def prepare_buffer(self, forecast: Any) -> None:
        """After the first step of a job that will save in the background."""

    def save(self, step: int, state: State, metrics: Metrics, *, pin: bool) -> Checkpoint: ...

    def save_async(self, step: int, state: State, metrics: Metrics, *, pin: bool) -> Future[Checkpoint]: ...


@dataclass(frozen=True)
class Collaborators:
    ranks: Ranks
    holdings: Holdings
    saver: Saves
    places: Destinations
    restore: Callable[[State, Checkpoint | None], Checkpoint | None]
    """Restores a checkpoint, or for None the newest good one. It returns None on a first run."""
    must_wait: Callable[[], bool] | None = None
    """Whether a save on this rank would miss gradients that their optimizer has yet to use. It waits for no rank."""
    optimizers: KnownOptimizers = field(default_factory=KnownOptimizers)


@dataclass(frozen=True)
class Settings:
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
    rolled_back_to: Checkpoint | None = None


class Job:
    """A loop calls `begin`, `after_step` for as long as the answer is True, and `end`; or `leave` if it breaks off.

    Any of the three may raise `Preempted`. One that raises has already ended the job.
    """

    def __init__(self, state: State, settings: Settings, collaborators: Collaborators) -> None:
        self.state = state
        self.step = 0
        """The step whose body is running, or else the last that has finished."""
        self.body: Body | None = None
        """None unless a step's body is running."""
        self.last_saved: Checkpoint | None = None
        """The latest checkpoint of this job that is durable."""
        self.is_urgent = False
        """Whether the save under way is for a notice or a failure. All ranks agree on it."""
        self.preemption = Preemption(collaborators.saver.background.abort, collaborators.ranks.timeout)
        self.ending = Ending(collaborators.places, collaborators.saver.background)
        self._settings, self._with, self._saver = settings, collaborators, collaborators.saver
        self._lockstep, self._copies = Lockstep(), StateDictCopies({})
        self._opened = ExitStack()
        self._forecast: Any = None
        self._due: Body | None = None
        """The requests for a save that has not begun yet."""
        self._steps_waited = self._longest_wait = 0
        self._is_training = self._is_saved = self._is_out_of_time = self._is_ending = self._is_over = False
        self._has_restored = False
        self._saved_step = 0
        """The step that the job began at, or of its latest save."""

    def begin(self, at: int | None = None) -> bool:
        """Restore, and check that saves will work. Returns whether there is a step to train.

        at: the step that a framework has restored itself to, in which case nothing is restored here.
        """
        return self._or_leave(self._begin, at)

    def after_step(self, step: int | None = None) -> bool:
        """Save and stop as is due. Returns whether to train another step.

        step: the number of the step that has finished, from a loop that may count more than one at a time.
        """
        return self._or_leave(self._after_step, step)

    def end(self) -> None:
        """Save the last step that has finished, and wait until every place has it."""
        self._or_leave(self._end)

    def roll_back(self, checkpoint: Checkpoint) -> None:
        """In a body that has restored the job's weights: go on from that checkpoint."""
        assert self.body is not None
        self.body.rolled_back_to, self.body.metrics, self.body.pins = checkpoint, None, False
        self._with.holdings.end_training()
        self._with.holdings.begin_training(self.state)

    def leave(self, error: BaseException) -> None:
        """End without saving the step, whose state may be torn. GeneratorExit means a break or an unknown error."""
        if self._is_over or self.preemption.is_in_child:
            return
        body, self.body, self._is_ending = self.body, None, True
        is_unknown, number = isinstance(error, GeneratorExit), 0
        try:
            self._lockstep.leave()
            self._saver.background.settle()  # a generator that is being closed can't raise, so the next call does
            if number := self.preemption.unanswered:
                cause = "" if is_unknown else f" ({type(error).__name__}: {error})"
                tell(f"{signal.Signals(number).name} came in a step that did not finish{cause}, so it was not saved")
                if failure := self._saver.background.failure:  # the signal may end the process with no exit hook
                    tell(f"the latest background save failed: {failure}")
            if not is_unknown and (self._is_training or not isinstance(error, DirectoryInUseError)):
                self.ending.record("failed", error)  # but a job that was refused leaves the rightful one's record
            elif number:
                self.ending.record("preempted")
        finally:
            self._close()
        if not is_unknown:
            self.preemption.pass_on()
        elif body is not None and not self.ending.was_interrupted:
            self._report_unsaved(body)

    def _or_leave(self, work: Callable[..., T], *arguments: Any) -> T:
        try:
            # A job saves while gradients are out of reach only when it can wait no longer.
            with saving_without_those_out_of_reach():
                return work(*arguments)
        except BaseException as error:
            self.leave(error)
            raise

    def _begin(self, at: int | None) -> bool:
        settings, ranks = self._settings, self._with.ranks
        self.step, self._is_saved = self._resume() if at is None else at, True
        if self.step >= settings.total:
            return False
        outlook = Outlook(settings.total, settings.schedule.saves_between(self.step, settings.total))
        forecast = self._saver.preflight(self.step + 1, self.state, outlook)
        self._forecast = forecast if settings.in_background and outlook.saves > 1 else None
        with ranks.call("steps") as call:
            self._with.optimizers.refuse_stale(self.state)
            call.require_same("the steps to run", call.gather(f"{self.step + 1} to {settings.total}"))
            nonce, is_too_late = call.broadcast([os.urandom(12).hex(), settings.deadline.seconds_left() <= 0])
        if is_too_late:
            self.ending.record("preempted")
            self._stop(OUT_OF_TIME, "no step was trained", is_leader=call.is_leader)
        self._opened.enter_context(self.preemption)
        self._lockstep = self._opened.enter_context(ranks.lockstep(call, nonce, self._is_hurried))
        self._opened.callback(self._with.holdings.end_training)
        self._copies, self._is_training = StateDictCopies(self.state), True
        workers.shield_all()
        self._go_on()
        return self._open_step()

    def _resume(self) -> int:
        """Restore the state unless it already holds the run, and return the step that it stands at."""
        self._saver.background.wait()
        self._with.holdings.note_placeholders(self.state)
        start = self._with.holdings.start_of_loop(self.state, self._settings.total)
        with self._with.ranks.call("steps") as call:
            self._has_restored = needs_restore = call.on_any_rank(start.needs_restore)
        if not needs_restore and start.warning:
            warn(start.warning)
        try:
            checkpoint = self._with.restore(self.state, start.checkpoint) if needs_restore else start.checkpoint
        except NoCheckpointError as error:
            if start.checkpoint is not None:
                error.args = (f"{error}. These weights stood there. To start afresh, make a new manager.",)
            raise
        return checkpoint.step if checkpoint else 0

    def _go_on(self) -> None:
        self._with.holdings.begin_training(self.state)
        self.ending.record("running")
        self._settings.schedule.restart_clock()

    def _open_step(self) -> bool:
        if self.step >= self._settings.total:
            return False
        if self._is_saved or self._saver.last_step_begun == self.step:
            self._saved_step = self.step
        self.step, self.body, self._saver.last_step_begun = self.step + 1, Body(), None
        if self._settings.deadline.is_set:
            self._settings.deadline.begin_step()
        return True

    def _after_step(self, step: int | None) -> bool:
        if (body := self.body) is None:
            raise CheckpointError("the job has no step in progress")
        settings, before, self.body = self._settings, self.step - 1, None
        if restored := body.rolled_back_to:
            self.step, self._due, self._is_saved = restored.step, None, restored.step >= settings.total
            if body.metrics is not None:  # requested since, so that the roll-back outlasts a kill
                self._make_due(Body(restored.metrics | body.metrics))
        else:
            self.step, self._is_saved = self.step if step is None else step, False
            if body.metrics is not None or settings.schedule.falls_between(before, self.step):
                self._make_due(body)
        if body.stops or self.step >= settings.total:
            return False
        news = self._lockstep.exchange(self._own_news())
        if news.save_is_due or (restored and (news.exit_status or news.save_failed)):
            self._make_due(Body(restored.metrics if restored else None))  # this save takes that one's place
        is_urgent, forecast, self._forecast = bool(news.exit_status or news.save_failed), self._forecast, None
        if (is_urgent or self._due) and not self._puts_off():
            self._save(is_urgent)
        elif forecast is not None:
            self._saver.prepare_buffer(forecast)
        return self._open_step()

    def _end(self) -> None:
        if self._is_over:
            return
        if not self._is_training:
            self._with.places.catch_up()
        else:
            if (body := self.body) is not None:  # the loop has ended by itself, before this step
                self.step, self.body = self.step - 1, None
                if body.metrics is not None:
                    self._make_due(body)
            if self._due or not self._is_saved:
                self._save_now()
            self._saver.background.wait()
            self._answer_notices()
            try:
                self._await_copies(is_preempted=False)
            except TimeoutError:
                self._answer_notices()  # one that has come meanwhile, so that a requeue makes the copy
                raise
        self._with.holdings.note_ended(self.state, EndedLoop(self._settings.total, self._has_restored))
        self.ending.record("finished")
        self._close()
        self.preemption.pass_on()

    def _close(self) -> None:
        self._is_over = True
        self._opened.close()

    def _make_due(self, body: Body) -> None:
        due = self._due or Body()
        self._due = Body((due.metrics or {}) | (body.metrics or {}), pins=due.pins or body.pins)

    def _own_news(self) -> News:
        schedule, deadline, is_due = self._settings.schedule, self._settings.deadline, False
        if self._lockstep.is_leader:
            is_due = not self._due and schedule.time_is_up()
            if deadline.is_set:
                deadline.end_step()
                # Other ranks hear of the stop one step later, and the save may have to wait for the optimizer.
                self._steps_waited = self._steps_waited + 1 if self._with.must_wait and self._with.must_wait() else 0
                self._longest_wait = max(self._longest_wait, self._steps_waited)
                self._is_out_of_time |= self._lacks_time_for(1 + self._lockstep.delay + self._longest_wait)
                # Without one save behind it, the job could not know how long the last one takes.
                is_due = is_due or (not self._due and deadline.passes_halfway() and not schedule.durations)
        return News(self._own_status(), self._saver.background.failure is not None, is_due)

    def _own_status(self) -> int:
        return foremost([*(128 + number for number in self.preemption.notices), OUT_OF_TIME * self._is_out_of_time])

    def _is_hurried(self) -> bool:
        return self._is_ending or exit_hooks.is_exiting or bool(self._own_status())

    def _lacks_time_for(self, steps: int) -> bool:
        """Whether so many more steps might not fit before the deadline, with a save that waits for one in flight."""
        seconds_per_save = max(self._settings.schedule.durations, default=0.0) + self._with.places.seconds_per_copy()
        return self._settings.deadline.is_near(steps, 2 * seconds_per_save)

    def _puts_off(self) -> bool:
        """Whether the ranks train on to the optimizer's next step before they save, for a notice too."""
        if self._with.must_wait is None:
            return False
        with self._with.ranks.call("steps") as call:
            waits = any(call.gather(self._with.must_wait()))
            return bool(call.broadcast(waits and not (self._is_out_of_time and self._lacks_time_for(1))))

    def _save(self, is_urgent: bool) -> None:
        schedule, clock, background = self._settings.schedule, self._settings.clock, self._saver.background

        def note_saved(checkpoint: Checkpoint) -> None:
            self.last_saved = checkpoint
            schedule.note_save(stall, clock() - started, announce=self._lockstep.is_leader)

        def note_outcome(future: Future[Checkpoint]) -> None:
            if Future.exception(future) is None:  # the future's own method would count a failure as seen
                note_saved(future.result())

        began = clock()
        background.join()
        if is_urgent or background.failure:
            self.is_urgent = is_urgent
            self._save_now()
            self.is_urgent = False
            self._answer_notices()
            self._go_on()
            return
        due, started = self._take_due(), clock()
        if self._settings.in_background:
            future = self._saver.save_async(self.step, self.state, due.metrics, pin=due.pins)
            stall = clock() - began
            future.add_done_callback(note_outcome)
        else:
            checkpoint = self._saver.save(self.step, self.state, due.metrics, pin=due.pins)
            stall = clock() - began
            note_saved(checkpoint)
        schedule.restart_clock()

    def _save_now(self) -> None:
        """Save in the foreground. A failed background save ends the job, but the work since then is saved first."""
        due = self._take_due()
        self.preemption.take_up()
        try:
            self._saver.background.wait()
        except Exception:
            self._saver.save(self.step, self.state, due.metrics, pin=due.pins)
            raise
        self.last_saved = self._saver.save(self.step, self.state, due.metrics, pin=due.pins)
        self._with.holdings.note(self.state, self.last_saved, list(self.state))

    def _take_due(self) -> Body:
        self._copies.refuse_stale()
        due, self._due, self._is_saved = self._due or Body(), None, True
        return due

    def _answer_notices(self) -> None:
        """Once the step is saved: run the program's own handlers, and raise unless every rank may go on."""
        self._lockstep.forget_news()
        if not (status := self._agree_on(self._own_status())):
            return
        self.preemption.take_up()
        self._is_ending = True
        self._await_copies(is_preempted=True)
        self.ending.record("preempted")  # first, since a handler may end the process
        try:
            self.preemption.run_programs_handlers()
        except BaseException:
            with suppress(RankError, Preempted):
                self._stop(self._agree_on(status), f"step {self.step} is saved", is_leader=self._lockstep.is_leader)
            self._close()
            raise
        with suppress(RankError):  # another rank's handler has ended its process
            status = self._agree_on(self._own_status())
        if status:
            self._stop(status, f"step {self.step} is saved", is_leader=self._lockstep.is_leader)
        self._is_ending = False

    def _agree_on(self, status: int) -> int:
        with self._with.ranks.call("steps") as call:
            statuses = call.gather(status)
            self._lockstep.clear()
            return int(call.broadcast(foremost(statuses)))

    def _await_copies(self, *, is_preempted: bool) -> None:
        def is_late() -> bool:
            return self._settings.deadline.seconds_left() <= 0 or bool(self.preemption.unanswered)

        try:
            self._with.places.await_copies(newest_only=is_preempted, is_late=is_late)
        except (OSError, CheckpointError) as error:
            if not is_preempted:
                raise
            warn(f"step {self.step} is saved, but not in the mirror: {error}")

    def _stop(self, status: int, outcome: str, *, is_leader: bool) -> NoReturn:
        self._close()
        if is_leader:
            cause = "the deadline" if status == OUT_OF_TIME else signal.Signals(status - 128).name
            tell(f"stopping for {cause}: {outcome}")
        raise Preempted(status)

    def _report_unsaved(self, body: Body) -> None:
        is_saved = self._saver.last_step_begun == self.step or body.rolled_back_to is not None
        is_last = self.step == self._settings.total
        if not is_saved and (is_last or body.metrics is not None or body.stops):
            which = "its last" if is_last else "whose save was requested"
            warn(
                f"steps() was left in step {self.step}, {which}, and that step was not saved. A step is saved when the "
                "loop asks for the next one: call request_stop() in place of break, and put steps() first in a zip()."
            )
        elif not is_saved and self._saved_step < self.step - 1 and self._lockstep.is_leader:
            tell(
                f"steps() was left in step {self.step}, and has saved no step after {self._saved_step}. "
                "To end a loop with a save, call request_stop() in place of break"
            )
