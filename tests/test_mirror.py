"""A run in two places."""

import errno
import gc
import json
import logging
import os
import shlex
import shutil
import signal
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path

import filelock
import psutil
import pytest
import torch
import torch.distributed as dist

import ckptkit
from ckptkit import Best, CheckpointManager, CheckpointWarning, DirectoryInUseError, Every, Last, Mirror, Trainable
from ckptkit.ranks import copy_team
from ckptkit.run import commit, copier, selection
from ckptkit.run.checked import CheckedFile
from ckptkit.run.records import inspect
from ckptkit.storage.local import LocalStorage
from tests import s3_server
from tests.fixtures import DIRECTORY
from tests.ranks import NO_NAME_LOOKUPS, on_ranks
from tests.support import assert_same, command, damage, flip_bit, marked, start_python, step_dirs, steps_of, tree_of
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
                manager._saver.copies.await_copies()


def until(condition):
    """Wait for what the mirror's thread is certain to bring about."""
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.01)
    raise AssertionError("it never came about")


def has_news(manager):
    return any(link.copier.warnings for link in manager._saver.copies._links)


def is_at_rest():
    return not any(thread.name == "ckptkit-mirror" for thread in threading.enumerate())


def steps_in(directory):
    return steps_of(CheckpointManager(directory))


@contextmanager
def mirror_is(how, far):
    """Stuck in its next write of a checkpoint, or failing every call."""
    gate, is_stuck = threading.Event(), threading.Event()

    def wrap(real):
        def call(self, path, *arguments, **options):
            if path.startswith(str(far if how == "down" else far / "step-")) and not gate.is_set():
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
    assert "mirrored step 3" in caplog.text and "the mirror is at the newest step" in caplog.text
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
    manager.close()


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
    monkeypatch.setattr(copier, "LONGEST_RETRY", 0.01)
    manager = CheckpointManager(run, keep=Last(2), mirror=far)
    steps = manager.steps(marked(0), 200, every=1, background=False)
    next(steps), until(is_at_rest)
    with pytest.warns(CheckpointWarning, match="mirror .* is failing") as caught, mirror_is("down", far):
        next(steps), until(lambda: has_news(manager))
        for _ in range(59):
            next(steps)
            assert len(step_dirs(run)) <= 3  # the rule's two, and one that a copy has in hand
    assert len(caught) == 1
    until((far / "step-00000060" / "manifest.json").exists), until(is_at_rest)  # with no further save
    assert steps_in(far) == [60]
    manager.close()


def test_what_waits_for_the_mirror_gives_way_when_a_save_needs_its_room(small_disk, far):
    state = {"model": torch.zeros(7 << 20, dtype=torch.uint8)}
    manager = CheckpointManager(small_disk, keep=Last(1), mirror=Mirror(far, keep=None))
    with manager, pytest.warns(CheckpointWarning, match="is failing"), mirror_is("down", far):
        for step in range(1, 7):
            manager.save(step, state)
            until(lambda step=step: step > 1 or has_news(manager))
    assert steps_in(far) == [5, 6]


def test_the_end_of_a_run_raises_without_its_mirror_and_a_preemption_says_so(run, far, capsys):
    manager, state = CheckpointManager(run, mirror=far), marked(0)
    next(steps := manager.steps(state, 1)), until(is_at_rest)
    with mirror_is("down", far), pytest.raises(OSError, match="mirror lacks checkpoints that are safe in"):
        next(steps)
    manager.close(), until(is_at_rest)
    assert steps_in(far) == [1], "close() tries again"

    manager = CheckpointManager(run, mirror=far)
    next(steps := manager.steps(state, 9)), until(is_at_rest)
    signal.raise_signal(signal.SIGTERM)
    with mirror_is("down", far):
        with (
            pytest.warns(CheckpointWarning, match="step 2 is saved, but not in the mirror"),
            pytest.raises(ckptkit.Preempted),
            manager,
        ):
            next(steps)
        assert "step 2 is saved, but not in the mirror yet" in capsys.readouterr().err
        for _ in range(2):
            with pytest.raises(OSError, match="not connected"):
                manager.close()
        with pytest.raises(OSError, match="may hold a newer checkpoint"):
            CheckpointManager(run, mirror=far).restore(state)
        until(is_at_rest)


def test_a_preempted_job_also_copies_the_best_and_the_milestones_that_waited(run, far):
    rules = [Last(1), Every(5), Best("loss", "min")]
    saved(run, None, range(1, 12), keep=rules)
    with pytest.raises(ckptkit.Preempted):
        for _ in CheckpointManager(run, keep=rules, mirror=far).steps(marked(0), 99):
            signal.raise_signal(signal.SIGTERM)
    assert {3, 5, 10, 12} <= set(steps_in(far))
    until(is_at_rest)


def test_a_roll_back_needs_no_mirror_and_a_notice_then_keeps_the_steps_metrics(run, far):
    saved(run, far, [1, 2])
    manager, state = CheckpointManager(run, mirror=far), marked(0)
    next(steps := manager.steps(state, 9)), until(is_at_rest)
    with mirror_is("down", far):
        assert manager.restore(state, 1).step == 1
    signal.raise_signal(signal.SIGTERM)
    with pytest.raises(ckptkit.Preempted), manager:
        next(steps)
    assert CheckpointManager(far).restore(state).metrics == {"loss": 2}


def test_a_best_that_stayed_on_an_earlier_machine_is_not_forgotten(run, far, tmp_path, monkeypatch):
    rules, moved = [Last(1), Best("loss", "min")], tmp_path / "new machine"
    saved(run, None, [3, 4], keep=rules)
    with monkeypatch.context() as patch:  # the machine goes before the best is copied
        wanted = selection.wanted
        patch.setattr(selection, "wanted", lambda *arguments: [each for each in wanted(*arguments) if each.is_urgent])
        saved(run, far, [5], keep=rules)
    saved(moved, far, [6, 7], keep=rules)
    assert command("copy", moved, tmp_path / "copy")[0] == 0
    for place in (far, moved, tmp_path / "copy"):
        code, _, error = command("export", place, tmp_path / "out", "--best")
        assert code == 2 and f"step 3, which lies in {run}" in error
    saved(run, far, [8], keep=rules)
    assert command("export", far, tmp_path / "out", "--best")[0] == 0


def test_a_mirror_that_stands_still_does_not_hold_the_loop_past_its_deadline(run, far):
    manager, now = CheckpointManager(run, mirror=far), [0.0]
    manager._clock = lambda: now[0]
    next(steps := manager.steps(marked(0), 9, until=timedelta(seconds=100))), until(is_at_rest)
    now[0] = 100.0
    with (
        mirror_is("stuck", far),
        pytest.warns(CheckpointWarning, match="step 1 is saved, but not in the mirror.*stands still"),
        pytest.raises(ckptkit.Preempted),
    ):
        next(steps)
    manager.close()


def test_a_notice_in_the_last_wait_for_a_mirror_that_stands_still_asks_for_a_requeue(run, far, monkeypatch):
    def wait(self, meter, real=copier.Copier.wait, **options):
        outage.close() if options.get("newest_only") else signal.raise_signal(signal.SIGTERM)
        real(self, meter, **options)

    manager = CheckpointManager(run, mirror=far)
    next(steps := manager.steps(marked(0), 1)), until(is_at_rest)
    with monkeypatch.context() as patch, ExitStack() as outage, pytest.raises(ckptkit.Preempted):
        outage.enter_context(mirror_is("stuck", far))
        patch.setattr(copier.Copier, "wait", wait)
        patch.setattr(copier, "_SECONDS_OF_SILENCE", 0.1)
        next(steps)
    manager.close()
    assert "preempted" in command("status", run)[1]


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
    assert ckptkit.verify(run).ok, "the restore has mended what it found"
    flip_bit(here, 5000), flip_bit(there, 5000)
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


def test_a_directory_that_is_only_stale_goes_on_from_the_mirror_in_silence(run, far, tmp_path):
    saved(run, far, [1, 2])
    saved(tmp_path / "second machine", far, [3, 4, 5])
    saved(run, far, [6])
    assert step_dirs(far) == ["step-00000004", "step-00000005", "step-00000006"]


def test_a_job_that_only_restores_and_closes_makes_the_copy_that_its_killed_writer_did_not(run, far):
    saved(run, far, [1]), saved(run, None, [2])
    with start_python(HOLDS_THE_LOCK, run) as writer:
        writer.stdout.readline()
        saved(run, far, [])
        assert steps_in(far) == [1], "a reader leaves it to a writer that is alive"
    saved(run, far, [], keep=Last(1))
    assert steps_in(far) == [1, 2]


HOLDS_THE_LOCK = """
    import sys, filelock
    with filelock.FileLock(sys.argv[1] + "/.lock"):
        print(flush=True), sys.stdin.read()
"""


@pytest.mark.parametrize("total", [2, 9], ids=["at its end", "after a break"])
def test_a_manager_that_is_dropped_leaves_no_thread_no_descriptor_and_no_lock(tmp_path, total):
    def trial(name):
        for step in CheckpointManager(tmp_path / name, mirror=tmp_path / f"{name} far").steps(
            marked(0), total, every=1
        ):
            if step == 3:
                break
        until(is_at_rest), gc.collect()

    trial("first")
    descriptors = psutil.Process().num_fds()
    trial("second")
    assert psutil.Process().num_fds() <= descriptors
    with filelock.FileLock(tmp_path / "second" / ".lock", blocking=False):
        assert steps_in(tmp_path / "second far") == [1, 2]


@pytest.mark.parametrize("how", ["the manager", "the command"])
def test_a_pin_that_is_removed_in_the_directory_goes_from_the_mirror_and_its_own_pins_stay(run, far, how):
    saved(run, far, [1, 2], keep=Last(2))
    for step in (1, 2):
        CheckpointManager(run).pin(step)
    saved(run, far, [3, 4, 5], keep=Last(2))
    assert steps_in(far) == [1, 2, 4, 5] and command("pin", far, "--step=2")[0] == 0
    for step in (1, 2):
        CheckpointManager(run).unpin(step) if how == "the manager" else command("pin", run, f"--step={step}", "--undo")
    saved(run, far, [6], keep=Last(2))
    assert (steps_in(run), steps_in(far)) == ([5, 6], [2, 5, 6])


@pytest.mark.parametrize("origin", ["Mirror(keep=)", "a bare path", "its own manager", "ckptkit copy", "no record"])
def test_a_mirror_that_is_named_by_its_path_loses_none_of_its_rules(run, far, tmp_path, origin):
    rules = [Last(1), Every(5), Best("loss", "min")]
    if origin == "Mirror(keep=)":
        saved(run, Mirror(far, keep=rules), range(1, 14), keep=Last(1))
    else:
        saved(
            far if origin == "its own manager" else run,
            far if origin == "a bare path" else None,
            range(1, 14),
            keep=rules,
        )
    if origin in ("ckptkit copy", "no record"):
        command("copy", run, far)
    if origin == "no record":
        (far / ".run.json").unlink()
    saved(tmp_path / "scratch", far, [14, 15, 16], keep=Last(2))
    assert steps_in(far) == ([3, 15, 16] if origin == "no record" else [3, 5, 10, 15, 16])
    saved(tmp_path / "scratch", Mirror(far, keep=Last(1)), [17])
    assert steps_in(far) == [17]


def test_commands_know_that_the_best_or_the_newest_lies_in_the_other_place(run, far, tmp_path):
    rules, moved = [Last(1), Best("loss", "min")], tmp_path / "new machine"
    saved(run, far, [2, 3, 4], keep=rules), saved(moved, far, [5, 6], keep=rules)
    code, _, error = command("export", moved, tmp_path / "out", "--best", "--dtype=fp16")
    assert code == 2 and not (tmp_path / "out").exists()
    assert command(*shlex.split(error.partition("run: ckptkit")[2]))[0] == 0
    assert_same(ckptkit.load_weights(tmp_path / "out")["w"], torch.full((4,), 3.0, dtype=torch.float16))
    listing = command("ls", moved)[1]
    assert listing.count("best loss") == 1 and f"best loss is step 3, which lies in {far}" in listing
    assert (
        command("export", moved, tmp_path / "newest")[0] == command("export", moved, tmp_path / "5", "--step=5")[0] == 0
    )

    assert list(CheckpointManager(run, mirror=far).steps(marked(0), 6)) == []
    assert f"newest checkpoint is step 6, which lies in {far}" in command("export", run, tmp_path / "stale")[2]
    with pytest.raises(ckptkit.NoCheckpointError, match="step 6, which lies in its mirror"):
        ckptkit.load_weights(run)
    saved(run, far, [7])
    assert ckptkit.load_weights(run)["w"][0] == 7 and command("export", far, tmp_path / "7")[0] == 0


def test_each_place_records_how_the_job_ended(run, far):
    def states():
        return {json.loads((each / ".run.json").read_text())["job"]["state"] for each in (run, far)}

    manager = CheckpointManager(run, mirror=far)
    next(steps := manager.steps(marked(0), 9)), until(is_at_rest)
    assert states() == {"running"}
    signal.raise_signal(signal.SIGTERM)
    with pytest.raises(ckptkit.Preempted):
        next(steps)
    until(is_at_rest)
    assert states() == {"preempted"}
    with pytest.raises(KeyError), manager:
        for _ in manager.steps(marked(0), 9):
            raise KeyError("label")
    until(is_at_rest)
    assert states() == {"failed"} and "KeyError: 'label'" in (far / ".run.json").read_text()
    list(CheckpointManager(run, mirror=far).steps(marked(0), 3)), until(is_at_rest)
    assert states() == {"finished"}


def test_a_copy_that_fails_and_that_nobody_collects_ends_the_process_with_1(run, far):
    code = """
        import shutil, sys, pathlib, ckptkit
        manager = ckptkit.CheckpointManager(sys.argv[1], mirror=sys.argv[2])
        pathlib.Path(sys.argv[2]).write_text("a file where the mirror should be")
        manager.save(1, {})
    """
    process = start_python(code, run, far, stderr=subprocess.STDOUT)
    assert f"the copy to the mirror {far} failed" in process.communicate()[0] and process.returncode == 1


@pytest.mark.slow
def test_a_healthy_job_on_several_ranks_ends_in_silence_without_close(run, far):
    code = """
        import sys, time, torch, torch.distributed as dist, ckptkit
        rank, port, run, far = sys.argv[1:]
        dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=int(rank), world_size=2)
        manager, state = ckptkit.CheckpointManager(run, mirror=far), {"w": torch.ones(9**6)}
        for _ in manager.steps(state, 2, every=1):
            pass
        manager.save(3, state)
        dist.destroy_process_group()
        time.sleep(3 * int(rank))
    """
    port, environment = s3_server.free_port(), os.environ | NO_NAME_LOOKUPS | {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [start_python(code, rank, port, run, far, stderr=subprocess.STDOUT, env=environment) for rank in (0, 1)]
    lines = [line for each in ranks for line in each.communicate()[0].splitlines()]
    assert [line for line in lines if "hostname of the client" not in line and "[Gloo]" not in line] == []
    assert [each.returncode for each in ranks] == [0, 0] and steps_in(far) == [1, 2, 3]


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
        copy_team.copy_files = lambda *arguments: None  # as rank 0 sees it
    with CheckpointManager(run, mirror=far) as manager:
        manager.save(1, build("fsdp", 0))
    return True


def test_a_share_that_rank_0_cannot_see_is_copied_again(run, far):
    assert all(on_ranks(2, upload_to_a_disk_of_ones_own, run, far)) and ckptkit.verify(far).resume_from.step == 1


@pytest.mark.parametrize("keeps", [(None, Best("loss", "min")), (Best("loss", "min"), None)])
def test_a_mirror_that_keeps_everything_and_the_best_keeps_a_best_whose_step_is_saved_again(run, far, keeps):
    for keep, saves in zip([*keeps, Last(1)], [[(2, 1.0)], [(3, 6.0)], [(2, 9.0), (3, 8.0)]], strict=True):
        with CheckpointManager(run, keep=keep, mirror=far) as manager:
            manager.restore(state := marked(0), 2 if keep == Last(1) else None)
            for step, loss in saves:
                manager.save(step, state, metrics={"loss": loss})
    assert sorted(each.metrics["loss"] for each in CheckpointManager(far).checkpoints()) == [1.0, 8.0, 9.0]


@pytest.mark.parametrize("look", ["look_at", "read_all"])
def test_a_pin_that_comes_during_another_threads_look_reaches_the_mirror(run, far, monkeypatch, look):
    with CheckpointManager(run, mirror=far) as manager:
        manager.save(1, marked(1))
        manager._saver.copies.await_copies()
        home = manager._places.home
        (slot,), name = home.inventory.records, "inspect" if look == "look_at" else "records"
        real = getattr(type(home.run), name)

        def overtaken(*arguments):
            monkeypatch.undo()
            stale = real(*arguments)
            command("pin", run, "--step=1")
            home.inventory.look_at(slot)
            return stale

        monkeypatch.setattr(type(home.run), name, overtaken)
        home.inventory.look_at(slot) if look == "look_at" else home.inventory.read_all()
    assert [each.pinned for each in CheckpointManager(far).checkpoints()] == [True]


def test_a_copy_that_is_thinned_again_while_it_is_completed_is_not_left_damaged(run, far, monkeypatch):
    saved(run, None, [1])
    assert command("copy", run, far, "--weights-only")[0] == 0
    rename, removed = os.replace, []

    def rename_and_lose_the_first(source, target):
        rename(source, target)
        if Path(target).name.startswith("state.") and not removed:
            removed.append(os.remove(target))

    monkeypatch.setattr("ckptkit.storage.system.replace", rename_and_lose_the_first)
    saved(run, far, [], keep=None)
    (item,) = ckptkit.verify(far).items
    assert removed and (item.status, item.can_resume) == ("ok", True)


@pytest.mark.parametrize("first_to_look", ["the copy", "the thinning"])
def test_a_thinning_and_a_completion_that_cross_leave_no_damage(run, far, monkeypatch, first_to_look):
    saved(run, None, [1])
    assert command("copy", run, far, *(["--weights-only"] if first_to_look == "the copy" else []))[0] == 0
    (folder,), remove, crossed = far.glob("step-*"), LocalStorage.remove, []
    ours, theirs = (".thinned", "state.json") if first_to_look == "the copy" else ("state.json", ".thinned")

    def remove_both(storage, path):
        remove(storage, path)
        if path == str(folder / ours) and not crossed:
            crossed.append((folder / theirs).unlink())

    monkeypatch.setattr(LocalStorage, "remove", remove_both)
    if first_to_look == "the copy":
        assert command("copy", run, far)[0] == 0  # at its second try
    else:
        commit.thin(storage := LocalStorage(), inspect(storage, str(folder)))
    (item,) = ckptkit.verify(far).items
    assert crossed and (item.status, item.can_resume) == ("ok", first_to_look == "the copy")
