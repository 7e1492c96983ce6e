"""The loop behind `steps` during a drill: a few steps, a save halfway and at the end, and then the process ends."""

from collections.abc import Callable, Generator
from typing import Any, NoReturn

from ckptkit.loop.gradients import GradientWatch
from ckptkit.loop.outsiders import Outsiders
from ckptkit.loop.steps import Body, Loop
from ckptkit.sandbox import Report, Sandbox
from ckptkit.saving.room import Outlook


class DrillLoop(Loop):
    def __init__(self, sandbox: Sandbox, seconds_to_restore: Callable[[], float], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._sandbox, self._seconds_to_restore = sandbox, seconds_to_restore
        self._report = Report()
        self._outsiders = Outsiders(self.state)

    def run(self) -> Generator[int, None, None]:
        orders, report, total = self._sandbox.orders, self._report, self._settings.total
        self.step = report.start = self._resume()
        if self.step > total:
            return  # an earlier stage of a script with several loops
        is_resume, report.end = orders.halfway is not None, orders.end or self.step + orders.steps
        if is_resume and self.step != orders.halfway:
            self._fail(
                f"it started again from step {self.step}, and not from step {orders.halfway}. It names another "
                "directory each time, or restores a fixed step"
            )
        if report.end > total and is_resume:
            self._fail(f"its loop now ends at step {total}, before step {report.end}")
        if report.end > total:
            left = total - self.step
            advice = f"pass --steps {left}" if left > 1 else "raise its total, or give it a new directory"
            self._give_up(f"its run stands at step {self.step} of {total}, so it has too few steps left: {advice}")
        forecast = self._saver.preflight(self.step + 1, self.state, Outlook(report.end, 2))
        self._access.holdings.note_trained(self.state)
        self._outsiders.look("halfway" if is_resume else "start")
        with GradientWatch(self.state) as self._gradients:
            is_accumulating = False
            while True:
                self.step, self.body = self.step + 1, Body()
                yield self.step
                body, self.body = self.body, None
                has_stepped, stops = self._agree_on(body)
                if body.rolled_back_to is not None:
                    self._give_up(f"it rolled back in step {self.step}")
                if self.step == report.end:
                    report.steps_after_halfway = report.steps_after_halfway or has_stepped
                    self._end(body, is_resume)
                if stops:
                    (self._fail if is_resume else self._give_up)(
                        f"it asked to stop in step {self.step}, before step {report.end}"
                    )
                if not is_resume and self.step == report.start + 1:
                    self._saver.prepare_buffer(forecast)
                    self._outsiders.look("after one step")
                # Where an optimizer steps only now and then, it may not do so again before the end.
                is_accumulating, middle = is_accumulating or not has_stepped, report.start + orders.steps // 2
                if (
                    not is_resume
                    and has_stepped
                    and report.halfway < middle
                    and (self.step >= middle or is_accumulating)
                ):
                    self._save_halfway(body)
                else:
                    report.steps_after_halfway = report.steps_after_halfway or has_stepped
                    if body.metrics is not None:
                        self._saver.save(self.step, self.state, body.metrics, pin=body.pins)

    def _agree_on(self, body: Body) -> tuple[bool, bool]:
        """Whether this step may be halfway, and whether the loop was asked to stop."""
        self._gradients.end_step()
        with self._access.ranks.call("steps") as call:
            has_stepped = call.on_any_rank(self._gradients.stepped_in_last_step)
            return has_stepped or not call.on_any_rank(self._gradients.has_optimizers), call.on_any_rank(body.stops)

    def _save_halfway(self, body: Body) -> None:
        report, clock = self._report, self._settings.clock
        started = clock()
        if self._settings.in_background:
            future = self._saver.save_async(self.step, self.state, body.metrics, pin=True)
            report.stall, checkpoint = clock() - started, future.result()
        else:
            checkpoint = self._saver.save(self.step, self.state, body.metrics, pin=True)
            report.stall = clock() - started
        report.halfway, report.size = self.step, checkpoint.size
        report.steps_after_halfway = False
        self._outsiders.look("halfway")

    def _end(self, body: Body, is_resume: bool) -> NoReturn:
        report = self._report
        if not (is_resume or report.halfway):
            self._give_up(
                f"no optimizer stepped in time for a save before step {report.end}, as happens when gradients "
                "accumulate or a scaler skips steps: ask for more steps, "
                f"such as --steps {4 * self._sandbox.orders.steps}"
            )
        checkpoint = self._saver.save(self.step, self.state, body.metrics)
        report.end_path, report.has_nan = checkpoint.path, checkpoint.has_nan
        report.seconds_to_restore = self._seconds_to_restore()
        self._outsiders.look("end")
        with self._access.ranks.call("steps") as call:
            report.ranks, report.outside = call.size, call.gather(self._outsiders.report())
            call.broadcast(None)
        self._sandbox.finish(report if call.is_leader else None)

    def _give_up(self, problem: str) -> NoReturn:
        self._sandbox.finish(Report(problem))

    def _fail(self, problem: str) -> NoReturn:
        self._sandbox.finish(Report(problem, is_fault=True))
