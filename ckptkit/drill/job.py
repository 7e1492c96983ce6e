"""The job during a drill. It asks the real job for a save halfway and a stop soon after, and then the process ends."""

from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from typing import NoReturn

from ckptkit.drill.optimizer_steps import GradientWatch
from ckptkit.drill.outsiders import Outsiders
from ckptkit.drill.sandbox import Report, Sandbox
from ckptkit.job.job import Collaborators, Job, Settings, State
from ckptkit.job.schedule import Deadline, Schedule


class DrilledJob(Job):
    """A job with no schedule and no deadline, which reports on the script between its steps."""

    def __init__(
        self,
        sandbox: Sandbox,
        seconds_to_restore: Callable[[], float],
        state: State,
        settings: Settings,
        collaborators: Collaborators,
    ) -> None:
        never = Schedule(timedelta.max, settings.clock)
        super().__init__(
            state, replace(settings, schedule=never, deadline=Deadline(None, settings.clock)), collaborators
        )
        self._sandbox, self._seconds_to_restore = sandbox, seconds_to_restore
        self._is_resume, self._is_accumulating = sandbox.orders.halfway is not None, False
        self._report, self._outsiders = Report(), Outsiders(state)
        self._gradients = GradientWatch({})

    def begin(self, at: int | None = None) -> bool:
        orders, report, total = self._sandbox.orders, self._report, self._settings.total
        goes_on = super().begin(at)
        start = report.start = self.step - goes_on
        if start > total:
            return False  # an earlier stage of a script with several loops
        report.end = orders.end or start + orders.steps
        if self._is_resume and start != orders.halfway:
            self._fail(
                f"it started again from step {start}, and not from step {orders.halfway}. It names another "
                "directory each time, or restores a fixed step"
            )
        if report.end > total and self._is_resume:
            self._fail(f"its loop now ends at step {total}, before step {report.end}")
        if report.end > total:
            left = total - start
            advice = f"pass --steps {left}" if left > 1 else "raise its total, or give it a new directory"
            self._give_up(f"its run stands at step {start} of {total}, so it has too few steps left: {advice}")
        self._outsiders.look("halfway" if self._is_resume else "start")
        self._gradients = self._opened.enter_context(GradientWatch(self.state))
        return goes_on

    def after_step(self, step: int | None = None) -> bool:
        report, body, step = self._report, self.body, self.step if step is None else step
        assert body is not None
        has_stepped, stops = self._agree_on_step(body.stops)
        if body.rolled_back_to is not None:
            self._give_up(f"it rolled back in step {step}")
        if stops and step < report.end:
            (self._fail if self._is_resume else self._give_up)(
                f"it asked to stop in step {step}, before step {report.end}"
            )
        # Where an optimizer steps only now and then, it may not do so again before the end.
        self._is_accumulating |= not has_stepped
        middle, body.stops = report.start + self._sandbox.orders.steps // 2, step >= report.end
        wants_halfway = not (self._is_resume or body.stops) and report.halfway < middle
        if is_halfway := wants_halfway and has_stepped and (step >= middle or self._is_accumulating):
            body.metrics, body.pins = body.metrics or {}, True
        goes_on = super().after_step(step)
        self._saver.background.wait()
        if step == report.start + 1 and not self._is_resume:
            self._outsiders.look("after one step")
        if is_halfway and self.last_saved is not None and self.last_saved.step == step:
            report.halfway, report.size, report.stall = step, self.last_saved.size, self._settings.schedule.stalls[-1]
            report.steps_after_halfway = False
            self._outsiders.look("halfway")
        else:
            report.steps_after_halfway |= has_stepped
        return goes_on

    def end(self) -> None:
        report = self._report
        if report.start > self._settings.total:
            super().end()
            return
        if not (self._is_resume or report.halfway):
            self._give_up(
                f"no optimizer stepped in time for a save before step {report.end}, as happens when gradients "
                "accumulate or a scaler skips steps: ask for more steps, "
                f"such as --steps {4 * self._sandbox.orders.steps}"
            )
        super().end()
        assert self.last_saved is not None
        report.end_path, report.has_nan = self.last_saved.path, self.last_saved.has_nan
        report.seconds_to_restore = self._seconds_to_restore()
        self._outsiders.look("end")
        with self._with.ranks.call("steps") as call:
            report.ranks, report.outside = call.size, call.gather(self._outsiders.report())
            call.broadcast(None)
        self._sandbox.finish(report if call.is_leader else None)

    def _agree_on_step(self, stops: bool) -> tuple[bool, bool]:
        """Whether this step may be halfway, and whether the script asked to stop."""
        self._gradients.end_step()
        with self._with.ranks.call("steps") as call:
            has_stepped = call.on_any_rank(self._gradients.stepped_in_last_step)
            return has_stepped or not call.on_any_rank(self._gradients.has_optimizers), call.on_any_rank(stops)

    def _give_up(self, problem: str) -> NoReturn:
        self._finish(Report(problem))

    def _fail(self, problem: str) -> NoReturn:
        self._finish(Report(problem, is_fault=True))

    def _finish(self, report: Report) -> NoReturn:
        self._close()  # or the job would take the drill's signal for a notice
        self._sandbox.finish(report)
