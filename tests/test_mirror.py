"""A run in two places."""

import errno
import logging
import os
import shutil
import signal
import subprocess
import threading
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import ckptkit
from ckptkit import Best, CheckpointManager, CheckpointWarning, DirectoryInUseError, Every, Last, Mirror, Trainable
from ckptkit.catalog.checked import CheckedFile
from ckptkit.mirror import keeper, team
from ckptkit.storage.local import LocalStorage
from tests.fixtures import DIRECTORY
from tests.ranks import on_ranks
from tests.support import assert_same, damage, flip_bit, marked, start_python, step_dirs, steps_of, tree_of
from tests.test_extras import write_files
from tests.test_sharding import build, gathered, train
from tests.test_trainable import build as fine_tuned


@pytest.fixture
def far(tmp_path):
    return tmp_path / "far"


def saved(run, far, steps, offset=0, **options):
    """A job that resumes, and whose mirror keeps up with it."""
    with CheckpointManager(run, mirror=far, **options) as manager:
        manager.restore(marked(0))
        for step in steps:
            manager.save(step, marked(step + offset), metrics={"loss": abs(step - 3)})
            if far is not None:
                manager._saver.await_copies()


def steps_in(directory):
    return steps_of(CheckpointManager(directory))


@contextmanager
def mirror_is(how, far):
    """Stuck in its next write, or failing every call."""
    gate, is_stuck = threading.Event(), threading.Event()

    def wrap(real):
        def call(self, path, *arguments, **options):
            if path.startswith(str(far)) and not gate.is_set():
                if how == "down":
                    raise OSError(errno.EIO, "Transport endpoint is not connected", path)
                is_stuck.set(), gate.wait(60)
            return real(self, path, *arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("create", "names", "entries", "create_exclusive") if how == "down" else ("create",):
            patch.setattr(LocalStorage, name, wrap(getattr(LocalStorage, name)))
        try:
            yield is_stuck
        finally:
            gate.set()


def test_the_same_script_resumes_from_the_mirror_on_an_empty_disk(place, run, caplog):
    def job(total, base):
        mirror = Mirror(place / "far", storage_options=place.options)
        state = {"model": Trainable(fine_tuned(base)), "count": 0}
        with CheckpointManager(run, mirror=mirror, extras=write_files, info={"job": total}) as manager:
            for _ in manager.steps(state, total, every=2):
                state["count"] += 1
        return state

    caplog.set_level(logging.INFO, "ckptkit")
    job(3, 0)
    assert place.manager("far").checkpoints()[-1].info == {"job": 3} and place.verify("far").ok
    assert "mirrored step 3" in caplog.text and "the mirror is up to date" in caplog.text
    assert place.read("far/step-00000003/extras/empty") == b""
    shutil.rmtree(run)
    state = job(5, 1)
    assert state["count"] == 5 and step_dirs(run)[1:] == ["step-00000004", "step-00000005"]
    assert_same(state["model"].obj.state_dict(), fine_tuned(0).state_dict())


@pytest.mark.parametrize("source", ["new", "format-1"])
def test_adding_a_mirror_to_a_run_copies_what_it_lacks(run, far, source):
    if source == "new":
        saved(run, None, [5, 6, 7])
    else:
        shutil.copytree(DIRECTORY / "format-1" / "weights-only", run)
    before = steps_in(run)
    with CheckpointManager(run, mirror=far, keep=Last(4)) as manager:
        manager.save(8, {})
    assert steps_in(far) == [*before, 8] and tree_of(far / "step-00000007") == tree_of(run / "step-00000007")


def test_a_finished_run_whose_last_copy_never_landed_catches_up(run, far):
    saved(run, None, [9])
    assert list(CheckpointManager(run, mirror=far).steps(marked(0), 9)) == [] and steps_in(far) == [9]


def test_each_place_has_its_own_rules_and_both_are_listed(run, far):
    mirror = Mirror(far, keep=[Last(1), Every(4), Best("loss", "min", weights_only=True)])
    saved(run, mirror, range(1, 11), keep=Last(2))
    assert (steps_in(run), steps_in(far)) == ([9, 10], [3, 4, 8, 10])
    manager = CheckpointManager(run, mirror=far)
    assert steps_of(manager) == [3, 4, 8, 9, 10] and manager.checkpoints()[-1].path.startswith(str(run))
    assert (best := manager.best("loss", "min")).weights_only and ckptkit.load_weights(best)["w"][0] == 3
    manager.restore(state := marked(0), manager.checkpoints()[1])
    assert state["mark"] == 4 and manager.save(5, state).path == str(run / "step-00000005-r1")


def test_a_slow_mirror_stalls_nothing_skips_ahead_and_gets_every_milestone(run, far):
    manager = CheckpointManager(run, keep=Last(1), mirror=Mirror(far, keep=[Last(3), Every(4)]))
    with manager, mirror_is("stuck", far) as is_stuck:
        manager.save(1, marked(1))
        is_stuck.wait(60)
        for step in range(2, 11):
            manager.save(step, marked(step))
        manager.wait()
        assert steps_in(run) == [1, 4, 8, 10]
    assert (steps_in(run), steps_in(far)) == ([10], [4, 8, 10])


def test_an_outage_warns_once_fills_no_disk_and_is_made_up_for(run, far, monkeypatch):
    monkeypatch.setattr(keeper, "LONGEST_RETRY", 0.01)
    manager = CheckpointManager(run, keep=Last(2), mirror=far)
    steps = manager.steps(marked(0), 200, every=1, background=False)
    next(steps)
    with pytest.warns(CheckpointWarning, match="mirror .* is failing") as caught, mirror_is("down", far):
        assert max(len(step_dirs(run)) for _ in zip(range(60), steps, strict=False)) == 2
    assert len(caught) == 1
    for _ in range(1000):  # with no further save
        if (far / "step-00000060" / "manifest.json").exists():
            break
        threading.Event().wait(0.02)
    assert steps_in(far) == [60]
    manager.close()


def test_what_waits_for_the_mirror_gives_way_when_a_save_needs_its_room(small_disk, far):
    state = {"model": torch.zeros(7 << 20, dtype=torch.uint8)}
    manager = CheckpointManager(small_disk, keep=Last(1), mirror=Mirror(far, keep=None))
    with manager, pytest.warns(CheckpointWarning, match="is failing"), mirror_is("down", far):
        for step in range(1, 7):
            manager.save(step, state)
    assert steps_in(far) == [5, 6]


def test_the_end_of_a_run_raises_without_its_mirror_and_a_preemption_warns(run, far):
    manager, state = CheckpointManager(run, mirror=far), marked(0)
    next(steps := manager.steps(state, 1))
    with mirror_is("down", far), pytest.raises(OSError, match="mirror lacks checkpoints that are safe in"):
        next(steps)
    next(steps := manager.steps(state, 9))
    signal.raise_signal(signal.SIGTERM)
    with mirror_is("down", far):
        with (
            pytest.warns(CheckpointWarning, match="step 2 is saved, but not in the mirror"),
            pytest.raises(ckptkit.Preempted),
        ):
            next(steps)
        manager.save(3, state)
        with pytest.raises(OSError, match="not connected"):
            manager.close()
        with pytest.raises(OSError, match="may hold a newer checkpoint"):
            CheckpointManager(run, mirror=far).restore(state)


def test_a_mirror_that_stands_still_does_not_hold_the_loop_past_its_deadline(run, far):
    manager, now = CheckpointManager(run, mirror=far), [0.0]
    manager._clock = lambda: now[0]
    next(steps := manager.steps(marked(0), 9, until=timedelta(seconds=100)))
    now[0] = 100.0
    with (
        mirror_is("stuck", far),
        pytest.warns(CheckpointWarning, match="step 1 is saved, but not in the mirror.*stands still"),
        pytest.raises(ckptkit.Preempted),
    ):
        next(steps)
    manager.close()


def test_a_script_that_just_ends_finishes_its_copy(run, far):
    code = """
import sys, torch, ckptkit
ckptkit.CheckpointManager(sys.argv[1], mirror=sys.argv[2]).save_async(1, {"w": torch.ones(9**7)})
"""
    assert start_python(code, run, far, stderr=subprocess.STDOUT).communicate()[0] == "" and steps_in(far) == [1]


def test_a_mirror_that_cannot_serve_is_refused_before_training(run, far, shared_dir, unprivileged):
    for inside in (run, run / "copy", run.parent, f"file://{run}"):
        with pytest.raises(ValueError, match="place of its own"):
            CheckpointManager(run, mirror=inside)
    saved(far, None, [7]), saved(run, None, [1])
    before = tree_of(far), tree_of(run)
    for call in (lambda manager: next(manager.steps({}, 9)), lambda manager: manager.save(8, {})):
        with pytest.raises(DirectoryInUseError, match="two different runs"):
            call(CheckpointManager(run, mirror=far))
    assert (tree_of(far), tree_of(run)) == before
    with pytest.raises(DirectoryInUseError, match="already holds a run that reached step 7"):
        CheckpointManager(run.with_name("empty"), mirror=far).save(1, {})
    (shared_dir / "closed").mkdir(0o555)
    with unprivileged(), pytest.raises(PermissionError):
        next(CheckpointManager(shared_dir / "run", mirror=shared_dir / "closed").steps({}, 9))


FAULTS = {
    "another block": lambda file: flip_bit(file, 5000),
    "the header": lambda file: flip_bit(file, 1),
    "cut": lambda file: os.truncate(file, 5000),
    "missing": os.remove,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_two_damaged_copies_make_a_good_one(run, far, fault):
    source = {"model": {"w": torch.arange(3_000_000.0)}}
    with CheckpointManager(run, mirror=far) as manager:
        manager.save(1, source)
    here, there = (each / "step-00000001" / "model.safetensors" for each in (run, far))
    FAULTS[fault](here)
    if fault in ("another block", "the header"):
        flip_bit(there)
    with pytest.warns(CheckpointWarning, match=f"those parts were read from {there.parent}"):
        CheckpointManager(run, mirror=far).restore(target := {"model": {"w": torch.zeros(3_000_000)}})
    assert_same(target, source)
    flip_bit(there, 5000)
    with pytest.raises(ckptkit.CorruptCheckpointError):
        CheckpointManager(run, mirror=far).restore(target)


def test_damage_is_never_copied_and_displaces_nothing(run, far):
    saved(run, far, [1], keep=Last(1))
    saved(run, None, [2], keep=Last(1))
    damage(CheckpointManager(run).checkpoints()[-1], "state.safetensors")
    manager = CheckpointManager(run, mirror=far, keep=Last(1))
    with pytest.warns(CheckpointWarning, match="using step 1"):
        assert list(manager.steps(marked(0), 1)) == []
    assert step_dirs(far) == ["step-00000001"] and ckptkit.verify(far).ok


@pytest.mark.parametrize("unmirrored", [[3, 4, 9], [3], "a roll-back"])
def test_when_a_run_has_diverged_the_mirrors_line_wins(run, far, tmp_path, unmirrored):
    saved(run, far, [1, 2], keep=None)
    with CheckpointManager(run) as first_machine:
        first_machine.restore(marked(0), 1 if unmirrored == "a roll-back" else 2)
        for step in [2, 7] if unmirrored == "a roll-back" else unmirrored:
            first_machine.save(step, marked(100 + step))
    saved(tmp_path / "second machine", far, [3, 5], keep=None)
    with CheckpointManager(run, mirror=far) as manager:
        with pytest.warns(CheckpointWarning, match="went on from its mirror on another machine"):
            assert manager.restore(state := marked(0)).step == state["mark"] == 5
        newest = manager.save(6, marked(6))
    assert newest.path.endswith("-r2" if unmirrored == "a roll-back" else "-r1")
    assert [CheckpointManager(far).load(each)["mark"] for each in CheckpointManager(far).checkpoints()] == [
        1,
        2,
        3,
        5,
        6,
    ]
    assert CheckpointManager(run, mirror=far).restore(marked(0)) == newest


def test_a_directory_that_is_only_stale_goes_on_from_the_mirror_in_silence(run, far, tmp_path):
    saved(run, far, [1, 2])
    saved(tmp_path / "second machine", far, [3, 4, 5])
    saved(run, far, [6])
    assert step_dirs(far) == ["step-00000004", "step-00000005", "step-00000006"]


def share_the_upload(rank, run, far):
    written, read, create, read_block = set(), set(), LocalStorage.create, CheckedFile.read_block
    LocalStorage.create = lambda self, path, *size: (written.add(path), create(self, path, *size))[1]
    state = build("fsdp", 0)
    for _ in CheckpointManager(run, mirror=far).steps(state, 2, every=1):
        train(state, 1)
    dist.barrier()
    shutil.rmtree(run, ignore_errors=True)
    dist.barrier()
    CheckedFile.read_block = lambda self, *arguments: (read.add(self.name), read_block(self, *arguments))[1]
    target = build("fsdp", 1)
    assert CheckpointManager(run, mirror=far).restore(target).step == 2
    assert_same(gathered(target), gathered(state))
    uploaded = {Path(path).name for path in written if path.startswith(str(far))}
    return [{name for name in names if name.startswith("model-rank")} for names in (uploaded, read)]


def test_each_rank_uploads_and_restores_its_own_part(run, far):
    assert on_ranks(2, share_the_upload, run, far) == [[{f"model-rank-0000{rank}.safetensors"}] * 2 for rank in (0, 1)]
    assert ckptkit.verify(far).ok


def leave_early(rank, run, far):
    manager, state = CheckpointManager(run, mirror=far), build("fsdp", 0)
    if rank == 1:
        LocalStorage.make_dir = lambda self, path: os.stat(far / "not mounted on this node")
    manager.save(1, state)
    manager.close()
    return True


def test_rank_0_takes_over_the_share_of_a_rank_that_cannot_do_it(run, far):
    assert all(on_ranks(2, leave_early, run, far)) and ckptkit.verify(far).resume_from.step == 1


def name_other_mirrors(rank, run, far):
    for mirror in (far if rank == 0 else None, far / str(rank)):
        manager, state = CheckpointManager(run, mirror=mirror), marked(0)
        for call in (partial(manager.restore, state), partial(manager.save, 1, state)):
            with pytest.raises(ckptkit.RankError, match="disagree on the mirror"):
                call()
    return True


def test_every_rank_must_name_the_same_mirror(run, far):
    assert all(on_ranks(2, name_other_mirrors, run, far))


def upload_to_a_disk_of_ones_own(rank, run, far):
    if rank == 1:
        team.copy_files = lambda *arguments: None  # as rank 0 sees it
    with CheckpointManager(run, mirror=far) as manager:
        manager.save(1, build("fsdp", 0))
    return True


def test_a_share_that_rank_0_cannot_see_is_copied_again(run, far):
    assert all(on_ranks(2, upload_to_a_disk_of_ones_own, run, far)) and ckptkit.verify(far).resume_from.step == 1
