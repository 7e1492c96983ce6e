"""The job under `steps`, driven by callbacks with a way to save of their own."""

import signal
from concurrent.futures import Future
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from ckptkit import CheckpointManager, DirectoryInUseError, Preempted
from ckptkit.engine.copies import Copies
from ckptkit.engine.holdings import Holdings
from ckptkit.engine.saving.background import Background
from ckptkit.job.job import Collaborators, Job, Settings
from ckptkit.job.schedule import Deadline, Schedule
from ckptkit.ranks import Ranks
from tests.ranks import on_ranks
from tests.test_steps import count, stop_at


class Framework:
    """A trainer that owns its loop and its checkpoints. It is also the job's saver and its places."""

    def __init__(self, total, every, *, start=0, until=None, must_wait=None):
        self.now, self.global_step, self.saved, self.endings, self.calls = 0, 0, {}, [], []
        self.background, self.last_step_begun, self._start = Background(), None, start
        clock = lambda: self.now  # noqa: E731
        settings = Settings(total, Schedule(every, clock), Deadline(until, clock), True, clock)
        waits = must_wait and (lambda: must_wait(self.global_step))
        self.job = Job({}, settings, Collaborators(Ranks(None, 60), Holdings(None), self, self, self._restore, waits))

    def fit(self, body=lambda step: None, *, stride=1):
        goes_on = self.job.begin()
        try:
            while goes_on:
                self.global_step, self.now = self.global_step + stride, self.now + 10
                stops_early = body(self.global_step) == "stop"
                goes_on = self.job.after_step(self.global_step) and not stops_early
        except BaseException as error:
            self.job.leave(error)
            raise
        self.job.end()
        return list(self.saved)

    def _restore(self, state, checkpoint):
        self.global_step = self._start
        return SimpleNamespace(step=self._start) if self._start else None

    def preflight(self, step, state, outlook):
        return None

    def save(self, step, state, metrics, *, pin):
        assert step == self.global_step and step not in self.saved
        self.saved[step] = metrics
        return SimpleNamespace(step=step)

    def save_async(self, step, state, metrics, *, pin):
        (future := Future()).set_result(self.save(step, state, metrics, pin=pin))
        return future

    def catch_up(self):
        self.calls.append("catch up")

    def await_copies(self, *, newest_only, is_late):
        self.calls.append("newest" if newest_only else "all")

    def seconds_per_copy(self):
        return 0.0

    def record_ending(self, state, error=None):
        self.endings.append(state if error is None else (state, type(error)))


def notice_in(wanted, number=signal.SIGTERM):
    return lambda step: step == wanted and signal.raise_signal(number)


def test_callbacks_get_the_schedule_the_resume_and_the_last_save():
    framework = Framework(25, 10, start=10)
    assert framework.fit() == [20, 25] and (framework.endings, framework.calls) == (["running", "finished"], ["all"])
    finished = Framework(25, 10, start=25)
    assert finished.fit() == [] and (finished.endings, finished.calls) == (["finished"], ["catch up"])
    assert Framework(12, 5).fit(stride=2) == [6, 10, 12], "Lightning counts each optimizer's step"


@pytest.mark.parametrize(("last", "saved"), [(13, [10, 13]), (10, [10])])
def test_a_framework_that_stops_by_itself_has_its_last_step_saved_once(last, saved):
    assert Framework(99, 10).fit(lambda step: step == last and "stop") == saved


def test_a_notice_or_the_deadline_raises_out_of_the_frameworks_loop():
    handler = signal.getsignal(signal.SIGTERM)
    for until, body, status, last in ((None, notice_in(7), 143, 7), (timedelta(seconds=100), bool, 124, 9)):
        framework = Framework(99, 50, until=until)
        with pytest.raises(Preempted) as caught:
            framework.fit(body)
        assert (caught.value.code, max(framework.saved), framework.calls) == (status, last, ["newest"])
        assert framework.endings == ["running", "preempted"] and signal.getsignal(signal.SIGTERM) is handler


def test_a_failure_is_recorded_with_its_error_and_saves_nothing():
    framework = Framework(99, 10)
    with pytest.raises(ZeroDivisionError):
        framework.fit(lambda step: 1 / (step - 13))
    assert list(framework.saved) == [10] and framework.endings == ["running", ("failed", ZeroDivisionError)]


def between_optimizer_steps(step):
    return step % 4 != 0


def test_a_save_waits_for_the_optimizer_with_its_metrics_but_not_past_the_last_step():
    framework = Framework(14, 5, must_wait=between_optimizer_steps)
    assert framework.fit(lambda step: step == 1 and setattr(framework.job.body, "metrics", {"loss": 1})) == [
        4,
        8,
        12,
        14,
    ]
    assert framework.saved[4] == {"loss": 1} and not framework.saved[8]


def test_a_notice_waits_for_the_optimizer_too():
    framework = Framework(99, 50, must_wait=between_optimizer_steps)
    with pytest.raises(Preempted):
        framework.fit(notice_in(5))
    assert list(framework.saved) == [8]


@pytest.mark.parametrize(("must_wait", "last"), [(between_optimizer_steps, 16), (lambda step: True, 18)])
def test_a_deadline_stops_at_an_optimizers_step_if_one_comes_in_time(must_wait, last):
    framework = Framework(99, 50, until=timedelta(seconds=195), must_wait=must_wait)
    with pytest.raises(Preempted):
        framework.fit()
    assert max(framework.saved) == last


def agreeing(rank):
    def body(step):
        dist.all_reduce(torch.ones(1))
        if rank == 1 and step in (9, 17):
            signal.raise_signal(signal.SIGUSR2)

    def handler(number, frame):
        heard.append(max(framework.saved))
        if len(heard) == 2:
            raise SystemExit(7)  # as submitit's does, on one rank only

    heard = []
    signal.signal(signal.SIGUSR2, handler)
    framework = Framework(99, 5, must_wait=lambda step: rank == 1 and between_optimizer_steps(step))
    with pytest.raises(SystemExit) as caught:
        framework.fit(body)
    return list(framework.saved), heard, caught.value.code, framework.endings


def test_ranks_agree_on_waiting_and_on_going_on_after_a_handler():
    saved, endings = [8, 12, 16, 20], ["running", "preempted", "running", "preempted"]
    assert on_ranks(2, agreeing) == [(saved, [], 128 + signal.SIGUSR2, endings), (saved, [12, 20], 7, endings)]


@pytest.fixture
def endings(monkeypatch):
    recorded = []
    monkeypatch.setattr(Copies, "record_ending", lambda _, state, error=None: recorded.append((state, type(error))))
    return recorded


@pytest.mark.parametrize(
    ("body", "state", "error"),
    [
        (stop_at(3), "finished", type(None)),
        (lambda step: 1 / (step - 3), "failed", ZeroDivisionError),
    ],
)
def test_a_loop_that_was_left_is_recorded_when_its_manager_closes(run, endings, body, state, error):
    try:
        with CheckpointManager(run) as manager:
            count(manager, 9, body)
            assert len(endings) == 1
    except ZeroDivisionError:
        pass
    assert endings == [("running", type(None)), (state, error)]


def test_a_job_that_is_refused_its_directory_records_nothing(run, endings):
    with CheckpointManager(run / "other") as other, CheckpointManager(run / "own") as manager:
        state, fork = {"count": 0}, other.save(1, {"count": 1})
        manager.save(5, state)
        manager.restore(state, fork.path)
        with pytest.raises(DirectoryInUseError):
            count(manager, 9, state=state)
    assert endings == []
