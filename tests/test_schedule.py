"""`every="auto"` and `until=`, on a clock that the test turns."""

import logging
from datetime import datetime, timedelta, timezone

import pytest
import torch
import torch.distributed as dist

from ckptkit import CheckpointManager, Preempted
from tests.ranks import on_ranks
from tests.support import steps_of
from tests.test_steps import fake_clock


class Slow:
    """An entry whose saving takes time on the clock."""

    def __init__(self, clock, seconds):
        self._spend = lambda: setattr(clock, "now", clock.now + seconds)

    def state_dict(self):
        self._spend()
        return {"it is": "slow"}

    def load_state_dict(self, state):
        pass


def train(manager, total, step_seconds, save_seconds, **options):
    clock = fake_clock(manager)
    try:
        for step in manager.steps({"slow": Slow(clock, save_seconds)}, total, background=False, **options):
            clock.now += step_seconds(step) if callable(step_seconds) else step_seconds
            if dist.is_initialized():
                dist.all_reduce(torch.ones(1))
    except Preempted as stop:
        return stop.code, clock.now
    return 0, clock.now


@pytest.mark.parametrize(("stall", "interval"), [(0.1, 60), (3, 300), (50, 1800), (300, 3000)])
def test_auto_spends_a_hundredth_of_the_time_within_its_limits(manager, caplog, stall, interval):
    caplog.set_level(logging.INFO, "ckptkit")
    gap = interval // 20
    train(manager, 3 + 2 * gap + 1, 20.001, stall)
    assert steps_of(manager) == [3, 3 + gap, 3 + 2 * gap, 4 + 2 * gap]
    assert [line.partition(":")[0] for line in caplog.messages if "every" in line] == [f"saving every {interval} s"]


@pytest.mark.parametrize("as_datetime", [False, True])
def test_until_stops_in_time_for_a_last_save_and_the_run_goes_on_later(manager, capfd, as_datetime):
    until = datetime.now(timezone.utc) + timedelta(hours=1) if as_datetime else timedelta(hours=1)
    code, ended = train(manager, 9999, lambda step: 100 if step % 20 == 0 else 10, 60, every=1000, until=until)
    assert code == 124 and 3200 < ended <= 3600 and "stopping for the deadline" in capfd.readouterr().err
    halfway, last = steps_of(manager)
    assert train(manager, last + 2, 10, 60, every=1000, until=until)[0] == 0 and steps_of(manager) == [
        halfway,
        last,
        last + 2,
    ]


def test_a_deadline_that_has_passed_trains_nothing(manager):
    assert train(manager, 9, 1, 0, until=datetime.now() - timedelta(seconds=1)) == (124, 0) and steps_of(manager) == []
    for wrong in ({"until": 3600}, {"every": "often"}):
        with pytest.raises(TypeError, match=r"until must be|every"):
            manager.steps({}, 9, **wrong)


def on_a_deadline(rank, run):
    manager = CheckpointManager(run, keep=None)
    return *train(manager, 9999, 20 * (1 + rank), 2, until=timedelta(minutes=10)), steps_of(manager)


def test_ranks_go_by_rank_0s_clock(run):
    (code, ended, steps), (other_code, _, other_steps) = on_ranks(2, on_a_deadline, run)
    assert code == other_code == 124 and 540 < ended <= 600 and steps == other_steps == [4, 15, 26, 28]
