"""The iterator that `CheckpointManager.steps` returns. It drives a job."""

import sys
from collections.abc import Callable, Generator, Iterator

from ckptkit.job.job import Job
from ckptkit.job.unwinding import ForStatement


class Steps(Iterator[int]):
    """The steps of a job. When it ends, a notice that no step took up goes to the earlier handler."""

    def __init__(self, job: Job, on_start: Callable[[], None]) -> None:
        self._generator, self._preemption = _drive(job, on_start), job.preemption
        self._ending = job.ending
        self._statement: ForStatement | None = None

    def __next__(self) -> int:
        self._statement = self._statement or ForStatement(sys._getframe().f_back)
        return next(self._generator)

    def close(self) -> None:
        try:
            self._generator.close()
        finally:
            self._preemption.pass_on()

    def __del__(self) -> None:
        try:
            if self._statement is not None and self._statement.is_left_by_exception(sys._getframe().f_back):
                self._ending.was_interrupted = True
            self._generator.close()
        finally:
            self._pending_error = self._preemption.pass_on_from_finalizer()


def _drive(job: Job, on_start: Callable[[], None]) -> Generator[int, None, None]:
    on_start()
    try:
        goes_on = job.begin()
        while goes_on:
            yield job.step
            goes_on = job.after_step()
        job.end()
    except BaseException as error:
        job.leave(error)
        raise
