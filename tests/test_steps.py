"""manager.steps: what is saved when, and what a signal does."""

import multiprocessing
import os
import signal
import threading
import time
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import ckptkit
from ckptkit import CheckpointManager, Preempted, RankError
from ckptkit.storage.files import FileWriter
from tests.ranks import on_ranks
from tests.support import damage, make_state, step_dirs, steps_of
from tests.test_background import hold_writes, no_space

SIGNALS = [signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT]


def count(manager, total, body=lambda step: None, every=10, state=None, **options):
    """The steps that were run. The state counts them, and so shows which step it came from."""
    state, seen = state or {"count": 0}, []
    for step in manager.steps(state, total, every=every, **options):
        state["count"] += 1
        assert state["count"] == step
        seen.append(step)
        if body(step) == "break":
            break
    return seen


def stop_at(last):
    return lambda step: "break" if step == last else None


def fake_clock(manager):
    clock = SimpleNamespace(now=0)
    manager._clock = lambda: clock.now
    return clock


@pytest.mark.parametrize("background", [True, False])
def test_it_saves_every_so_many_steps_and_after_the_last(manager, run, background):
    assert count(manager, 25, background=background) == list(range(1, 26))
    assert step_dirs(run) == ["step-00000010", "step-00000020", "step-00000025"]
    assert [manager.load(step)["count"] for step in (10, 20, 25)] == [10, 20, 25]
    assert count(CheckpointManager(run), 25) == count(CheckpointManager(run), 7) == []
    assert count(CheckpointManager(run), 27) == [26, 27]


def test_it_saves_every_so_much_time_and_on_request(manager):
    clock = fake_clock(manager)

    def body(step):
        clock.now += 25
        if step in (4, 11):
            manager.request_save({"loss": torch.tensor(0.5)})
            manager.request_save({"step": step})

    count(manager, 11, body, every=timedelta(minutes=1))
    assert steps_of(manager) == [3, 4, 7, 10, 11]
    assert [each.metrics for each in manager.checkpoints()[1::3]] == [{"loss": 0.5, "step": n} for n in (4, 11)]
    assert manager.checkpoints()[2].metrics == {}


def test_a_body_that_breaks_or_raises_is_not_saved_and_the_save_before_it_is_finished(manager, run, monkeypatch):
    threading.Timer(0.3, hold_writes(monkeypatch.setattr).set).start()
    state = {"count": 0}
    with pytest.warns(ckptkit.CheckpointWarning, match="left in step 20, its last"):
        count(manager, 20, lambda step: manager.request_save() or "break" if step == 20 else None, state=state)
    assert step_dirs(run) == ["step-00000010"] and ckptkit.verify(run).ok
    with pytest.raises(ZeroDivisionError):
        count(manager, 30, lambda step: 1 / (step - 20), state=state)
    assert count(manager, 12, state=state) == [11, 12]


def test_it_goes_on_from_an_earlier_restore_or_loop(manager, run):
    count(manager, 30)
    state = {"count": 0}
    manager.restore(state, 10)
    assert count(manager, 99, stop_at(12), state=state) == [11, 12]
    assert count(manager, 13, state=state) == [11, 12, 13], "the roll-back holds after a break"
    state["new entry"] = 1
    assert count(manager, 14, state=state) == [14]
    assert step_dirs(run)[1:3] == ["step-00000013-r1", "step-00000014-r1"]


def test_a_restore_in_the_body_rolls_the_loop_back(manager):
    state, spikes = {"count": 0}, [4]
    seen = count(manager, 5, lambda step: step in spikes and spikes.pop() and manager.restore(state), 2, state)
    assert seen == [1, 2, 3, 4, 3, 4, 5] and steps_of(manager) == [2, 4, 5]


def test_it_falls_back_past_damage(manager, run):
    count(manager, 20)
    damage(manager.checkpoints()[-1], "state.json")
    with pytest.warns(ckptkit.CheckpointWarning, match="using step 10"):
        assert count(CheckpointManager(run), 20)[0] == 11


def test_mistakes_show_before_the_first_step(manager, run, shared_dir, unprivileged):
    with pytest.raises(ckptkit.UnsupportedStateError, match="lock"):
        next(manager.steps({"lock": threading.Lock()}, 9, every=5))
    shared_dir.chmod(0o555)
    with unprivileged(), pytest.raises(PermissionError):
        next(CheckpointManager(shared_dir).steps({}, 9, every=5))
    with pytest.raises(ValueError, match="needs the entry 'model'"):
        next(CheckpointManager(run, keep=ckptkit.Last(1, weights_only=True)).steps({}, 9, every=5))
    for total, every in ((9, 0), (9, 1.5), (9, None), (9, timedelta(0)), (-1, 1), (1e5, 1)):
        with pytest.raises((TypeError, ValueError), match=r"every|total"):
            manager.steps({}, total, every=every)
    with pytest.raises(ckptkit.CheckpointError, match="body of steps"):
        manager.request_save()
    assert count(manager, 9, stop_at(1)) == [1] and step_dirs(run) == []


def test_a_failed_background_save_ends_the_loop_after_another_try(manager, monkeypatch):
    write_block = FileWriter.write_block
    monkeypatch.setattr(FileWriter, "write_block", no_space)

    def body(step):
        if step == 11:
            manager._saver.background.join()
            monkeypatch.setattr(FileWriter, "write_block", write_block)

    with pytest.raises(OSError, match="No space"):
        count(manager, 99, body)
    assert steps_of(manager) == [11]


@pytest.mark.parametrize("number", SIGNALS)
@pytest.mark.parametrize("when", [13, 20])
def test_a_signal_lets_the_step_finish_saves_it_and_exits(manager, number, when, capfd):
    handlers = list(map(signal.getsignal, SIGNALS))
    with pytest.raises(Preempted) as caught:
        count(manager, 20, lambda step: step == when and signal.raise_signal(number))
    assert isinstance(caught.value, SystemExit) and caught.value.code == 128 + number
    assert manager.load()["count"] == when and f"{number.name}: step {when} is saved" in capfd.readouterr().err
    assert list(map(signal.getsignal, SIGNALS)) == handlers


def test_a_second_ctrl_c_stops_at_once_and_gives_up_the_save_in_flight(manager, run, monkeypatch):
    gate = hold_writes(monkeypatch.setattr)

    def body(step):
        if step == 11:
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        count(manager, 20, body)
    gate.set()
    assert steps_of(manager) == step_dirs(run) == []


def test_handlers_are_put_back_after_a_break_and_at_close(manager):
    handlers = list(map(signal.getsignal, SIGNALS))
    count(manager, 9, stop_at(1))
    assert list(map(signal.getsignal, SIGNALS)) == handlers
    kept = manager.steps({}, 9, every=5)
    next(kept)
    assert list(map(signal.getsignal, SIGNALS)) != handlers
    manager.close()
    assert list(map(signal.getsignal, SIGNALS)) == handlers


def test_a_child_forked_in_the_body_can_still_be_terminated(manager):
    context = multiprocessing.get_context("fork")
    for _ in manager.steps({}, 1, every=1):
        started = context.Event()
        child = context.Process(target=lambda started=started: (started.set(), time.sleep(60)))
        child.start()
        started.wait()
        child.terminate()
        child.join()
    assert child.exitcode == -signal.SIGTERM


def test_outside_the_main_thread_it_works_and_warns(manager):
    with pytest.warns(ckptkit.CheckpointWarning, match="outside the main thread"):
        thread = threading.Thread(target=count, args=(manager, 3))
        thread.start()
        thread.join()
    assert steps_of(manager) == [3]


def agreeing(rank, run):
    manager = CheckpointManager(run, keep=None, timeout=3)
    clock = fake_clock(manager)

    def body(step):
        dist.all_reduce(torch.ones(1))
        clock.now += 25 * (1 + rank)  # clocks need not agree
        if (rank, step) == (1, 10):
            os.kill(os.getpid(), signal.SIGUSR1)

    dist.barrier()
    store = dist.distributed_c10d._get_default_store()
    keys = store.num_keys()
    dist.barrier()
    with pytest.raises(Preempted) as caught:
        count(manager, 99, body, every=timedelta(minutes=1))
    dist.barrier()
    assert store.num_keys() <= keys
    outcome = [caught.value.code, steps_of(manager)]
    dist.barrier()

    for leaves in (True, False):
        try:
            count(manager, 99, lambda step, leaves=leaves: rank == 2 and ("break" if leaves else time.sleep(4)), 50)
        except RankError as error:
            outcome.append(str(error))
        dist.barrier()
    return outcome


@pytest.mark.slow
def test_ranks_agree_on_time_and_on_a_signal_that_one_got_and_name_one_that_stays_behind(run):
    first, second, _ = on_ranks(3, agreeing, run)
    assert first == second and first[:2] == [128 + signal.SIGUSR1, [4, 8, 11]]
    assert first[2].startswith("rank 2: left steps()") and first[3].startswith("rank 2: did not finish a step")


def test_a_save_that_is_requested_after_a_roll_back_makes_it_last_at_once(run):
    state, manager = make_state() | {"skipped": 0}, CheckpointManager(run)
    for step in manager.steps(state, 9, every=2, background=False):
        if state["skipped"]:
            break
        if step == 5:
            manager.request_save({"loss": 99.0})
            manager.restore(state, 2)
            state["skipped"] = 3
            manager.request_save()
    resumed = make_state() | {"skipped": 0}
    checkpoint = CheckpointManager(run).restore(resumed)
    assert (checkpoint.step, checkpoint.metrics, resumed["skipped"]) == (2, {}, 3)
