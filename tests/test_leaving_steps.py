"""Leaving `steps` early, signals that no step takes up, and a disk that is too small."""

import io
import signal
import time

import pytest
import torch
from torch import nn
from tqdm import tqdm

import ckptkit
from ckptkit import CheckpointManager, CheckpointWarning, Last, Preempted
from tests.support import damage, start_python, step_dirs, steps_of
from tests.test_steps import count, stop_at


@pytest.fixture
def heard():
    """The signals that reached the handler from before the loop."""
    numbers = []
    earlier = signal.signal(signal.SIGTERM, lambda number, frame: numbers.append(number))
    yield numbers
    signal.signal(signal.SIGTERM, earlier)


def test_request_stop_saves_the_step_and_ends_the_loop(manager):
    def body(step):
        if step == 15:
            manager.request_save({"accuracy": 1})
            manager.request_stop()

    assert count(manager, 99, body)[-1] == 15 and manager.best("accuracy", "max").step == 15
    assert count(manager, 99, lambda step: manager.request_stop()) == [16] and steps_of(manager) == [10, 15, 16]
    with pytest.raises(ckptkit.CheckpointError, match="body of steps"):
        manager.request_stop()


def test_a_loop_that_is_left_with_a_wanted_step_unsaved_warns(manager):
    with pytest.warns(CheckpointWarning, match=r"step 3, whose save was requested.*request_stop\(\)"):
        count(manager, 99, lambda step: step == 3 and (manager.request_save() or "break"))
    with pytest.warns(CheckpointWarning, match=r"step 5, its last.*first in a zip"):
        list(zip(range(5), manager.steps({}, 5, every=9), strict=False))
    assert steps_of(manager) == []


def test_an_ordinary_way_out_is_silent(manager, recwarn):
    state = {"count": 0}
    count(manager, 99, stop_at(12), state=state)
    count(manager, 12, lambda step: step == 12 and manager.save(12, state) and "break", state=state)
    list(zip(manager.steps(state, 14, every=9), range(2), strict=False))
    assert not recwarn.list and steps_of(manager) == [10, 12, 14]


def test_a_signal_that_a_break_overtakes_goes_to_the_earlier_handler(manager, heard, capfd):
    count(manager, 9, lambda step: signal.raise_signal(signal.SIGTERM) or "break")
    assert heard == [signal.SIGTERM] and "SIGTERM came in a step that did not finish" in capfd.readouterr().err
    with pytest.raises(KeyboardInterrupt):
        count(manager, 9, lambda step: signal.raise_signal(signal.SIGINT) or "break")
        time.sleep(0)  # Python handles a signal at the next call
    with pytest.raises(Preempted):
        count(manager, 9, lambda step: signal.raise_signal(signal.SIGTERM))
    assert heard == [signal.SIGTERM] * 2, "one that a step took up is heard once, after the save"


@pytest.mark.parametrize("end", ["closed", "collected"])
def test_an_iterator_that_a_bar_holds_passes_a_signal_on_when_it_ends(manager, heard, end):
    bar = tqdm(manager.steps({}, 9, every=5), file=io.StringIO())
    for _ in bar:
        break
    signal.raise_signal(signal.SIGTERM)
    assert heard == []
    if end == "closed":
        manager.close()
    del bar
    assert heard == [signal.SIGTERM]


def test_a_signal_that_comes_again_after_the_timeout_ends_a_process_that_left_its_loop(run):
    code = """
        import signal, sys, time, ckptkit
        held = ckptkit.CheckpointManager(sys.argv[1], timeout=0.5).steps({}, 9, every=5)
        next(held)
        signal.raise_signal(signal.SIGTERM), signal.raise_signal(signal.SIGTERM)
        time.sleep(0.7)
        print("no timer ended it", flush=True)
        signal.raise_signal(signal.SIGTERM)
        print("swallowed")
    """
    process = start_python(code, run)
    assert (process.communicate()[0], process.returncode) == ("no timer ended it\n", -signal.SIGTERM)


def test_two_loops_in_a_zip_put_the_handlers_back(tmp_path):
    handler, (first, second) = signal.getsignal(signal.SIGTERM), (CheckpointManager(tmp_path / name) for name in "ab")
    with pytest.warns(CheckpointWarning, match="its last"):
        list(zip(first.steps({}, 2, every=9), second.steps({}, 2, every=9), strict=False))
    assert signal.getsignal(signal.SIGTERM) is handler


@pytest.mark.parametrize(("handler", "saved"), [(signal.SIG_DFL, [1]), (signal.SIG_IGN, [3])])
def test_a_hangup_saves_unless_the_program_has_other_plans_for_it(manager, handler, saved):
    earlier = signal.signal(signal.SIGHUP, handler)
    try:
        count(manager, 3, lambda step: signal.raise_signal(signal.SIGHUP))
    except Preempted as stop:
        assert stop.code == 128 + signal.SIGHUP
    finally:
        signal.signal(signal.SIGHUP, earlier)
    assert steps_of(manager) == saved


def test_a_disk_that_holds_just_the_kept_checkpoints_warns_first_and_has_a_way_out(small_disk):
    def train(keep):
        with CheckpointManager(small_disk, keep=Last(keep)) as manager:
            list(manager.steps({"model": torch.zeros(7 << 20, dtype=torch.uint8)}, 100, every=10, background=False))
            return steps_of(manager)

    with pytest.warns(CheckpointWarning, match="up to 4 checkpoints"), pytest.raises(OSError, match="ckptkit prune"):
        train(3)
    assert train(2) == [90, 100]


def test_the_room_that_a_fresh_optimizer_will_need_is_counted(small_disk):
    model = nn.Linear(1024, 768)
    state = {"model": model, "optimizer": torch.optim.Adam(model.parameters())}
    with CheckpointManager(small_disk) as manager, pytest.warns(CheckpointWarning, match=r"of about 9\.\d MB"):
        next(manager.steps(state, 100, every=10))


def test_making_room_keeps_a_way_back_that_it_has_verified(small_disk):
    state = {"model": torch.zeros(7 << 20, dtype=torch.uint8)}
    with CheckpointManager(small_disk) as manager:
        damage([manager.save(step, state) for step in (1, 2, 3)][-1])
    with CheckpointManager(small_disk, keep=Last(1)) as manager:
        manager.save(4, state)
    assert step_dirs(small_disk) == ["step-00000003", "step-00000004"]
