"""One verdict on every rank, whatever goes wrong on one."""

import errno
import os
import resource
import signal
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import ckptkit
from ckptkit import CheckpointManager, Last, RankError
from ckptkit.ranks import open_collective
from ckptkit.ranks.mailbox import Mailbox
from ckptkit.storage.files import FileWriter
from ckptkit.storage.local import LocalStorage
from tests.ranks import NO_NAME_LOOKUPS, TORCHRUN, on_ranks
from tests.support import ROOT, assert_same, make_model, marked, step_dirs


def failure_of(action):
    with pytest.raises(RankError) as caught:
        action()
    return caught.value


def faults_that_all_survive(rank, run):
    manager, errors = CheckpointManager(run, keep=Last(1)), {}
    manager.save(1, marked(1))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if rank == 2:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))  # a real write that fails part-way
    errors["no room"] = failure_of(lambda: manager.save(2, marked(2)))
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    write_block = FileWriter.write_block

    def full(self, offset, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    for culprit in (0, 1):
        FileWriter.write_block = full if rank == culprit else write_block
        errors[f"full {culprit}"] = failure_of(lambda: manager.save(2, marked(2)))
        assert step_dirs(run) == ["step-00000001"]
    FileWriter.write_block = write_block
    errors["unsupported"] = failure_of(lambda: manager.save(2, {"a": threading.Lock() if rank == 1 else 0}))
    errors["steps"] = failure_of(lambda: manager.save(2 + (rank == 2), {}))
    errors["calls"] = failure_of(lambda: manager.restore({}) if rank == 1 else manager.save(2, {}))
    errors["behind"] = failure_of(lambda: manager.save(0, {}))
    state = marked(0) | ({"other": 0} if rank == 2 else {})
    errors["mismatch"] = failure_of(lambda: manager.restore(state))
    assert state["mark"] == 0 and not state["extra"].any(), "no rank changes its state"
    assert step_dirs(run) == ["step-00000001"]
    dist.barrier()
    manager.save(2, marked(2))
    return errors


def test_a_fault_on_one_rank_is_the_same_error_on_all_and_the_manager_goes_on(run):
    results = on_ranks(3, faults_that_all_survive, run)
    expected = {
        "no room": (OSError, "rank 2: [Errno 27] File too large"),
        "full 0": (OSError, "rank 0: [Errno 28] No space left"),
        "full 1": (OSError, "rank 1: [Errno 28] No space left"),
        "unsupported": (ckptkit.UnsupportedStateError, "rank 1: state['a'] is a _thread.lock"),
        "steps": (RankError, "step 2 with weights None on ranks 0, 1; step 3 with weights None on rank 2"),
        "calls": (RankError, "save() on ranks 0, 2; restore() on rank 1"),
        "behind": (ckptkit.DirectoryInUseError, "cannot save step 0"),
        "mismatch": (ckptkit.StateMismatchError, "rank 2: "),
    }
    for fault, (kind, text) in expected.items():
        (message,) = {str(errors[fault]) for errors in results}
        assert text in message and all(isinstance(errors[fault], kind) for errors in results)
    assert {errors["full 1"].errno for errors in results} == {errno.ENOSPC}
    assert step_dirs(run) == ["step-00000002"]


def call_alone(rank, run):
    hasty, errors = CheckpointManager(run, timeout=1), []
    for caller in (0, 1):
        dist.barrier()
        if rank == caller:
            errors.append(str(failure_of(lambda: hasty.save(1, {}))))
    dist.barrier()
    assert not run.exists()
    hasty.save(1, {})
    return errors


def test_a_call_that_only_one_rank_makes_times_out_naming_the_others(run):
    first, second, _ = on_ranks(3, call_alone, run)
    assert first[0].startswith("ranks 1, 2: did not join save() within 1 s")
    assert second[0].startswith("rank 0: did not join save() within 1 s")


def die_in_a_save(rank, run, victim, how):
    manager = CheckpointManager(run, timeout=2)
    dist.barrier()
    manager.save(1, marked(1))
    if rank == victim:
        FileWriter.write_block = lambda *arguments: os.kill(os.getpid(), how)
    started = time.monotonic()
    try:
        return str(failure_of(lambda: manager.save(2, marked(2)))), time.monotonic() - started
    except KeyboardInterrupt:
        return None


@pytest.mark.parametrize(
    ("victim", "how", "hosts_store", "cause"),
    [
        (1, signal.SIGKILL, False, "rank 1: made no progress in save() for 2 s"),
        (0, signal.SIGKILL, False, "rank 0: made no progress in save() for 2 s"),
        (0, signal.SIGKILL, True, "rank 0 or the job's store is gone"),
        (2, signal.SIGINT, False, "rank 2: KeyboardInterrupt"),
        (0, signal.SIGINT, False, "rank 0: KeyboardInterrupt"),
    ],
)
def test_a_rank_that_is_killed_mid_save(run, victim, how, hosts_store, cause):
    results = on_ranks(3, die_in_a_save, run, victim, how, hosted_by_rank_0=hosts_store)
    assert results.pop(victim) is None
    (message,) = {message for message, _ in results}
    assert message.startswith(cause)
    assert max(seconds for _, seconds in results) < 30, "the default timeout must not apply"
    with CheckpointManager(run) as manager:
        assert [checkpoint.step for checkpoint in manager.checkpoints()] == [1]
        assert ckptkit.verify(run).ok
        manager.save(2, {})
    assert step_dirs(run) == ["step-00000001", "step-00000002"]


def write_slowly(rank, run):
    manager, write_block = CheckpointManager(run, timeout=1.5), FileWriter.write_block
    one_at_a_time = threading.Lock()

    def slowly(*arguments):
        with one_at_a_time:
            time.sleep(0.3)
        write_block(*arguments)

    state = {"own": torch.full((12 << 21,), rank, dtype=torch.int32)}
    for step in (0, 1):
        FileWriter.write_block = slowly if rank == step else write_block
        dist.barrier()
        started = time.monotonic()
        manager.save(step, {"own": ckptkit.PerRank(state["own"])})
        assert time.monotonic() - started > 3


@pytest.mark.slow
def test_a_slow_rank_that_is_still_writing_is_not_a_dead_one(run):
    on_ranks(2, write_slowly, run)


def use_separate_disks(rank, root):
    def fresh():
        return CheckpointManager(root / f"node-{rank}", timeout=2)

    dist.barrier()
    return [str(failure_of(call)) for call in (lambda: fresh().restore({}), lambda: fresh().save(1, {}))]


def test_nodes_that_do_not_share_the_directory_hear_of_it_at_their_first_call(tmp_path):
    first, second = on_ranks(2, use_separate_disks, tmp_path)
    assert first == second and all(
        "rank 1: cannot see" in error and "shared=False" in error and "bucket" in error for error in first
    )
    assert step_dirs(tmp_path / "node-0") == []


def see_files_late(rank, run):
    """Each rank sees a file that it did not write only half a second after it first asks for it."""
    asked, real_open, real_entries = {}, LocalStorage.open, LocalStorage.entries

    def is_hidden(path):
        is_own = "rank-00001" in path if rank else "rank-00001" not in path
        return not is_own and time.monotonic() < asked.setdefault(path, time.monotonic()) + 0.5

    def late_open(self, path, **options):
        return real_open(self, path + ".unseen" * is_hidden(path), **options)

    def late_entries(self, path):
        return {name: entry for name, entry in real_entries(self, path).items() if not is_hidden(f"{path}/{name}")}

    manager, state = CheckpointManager(run), marked(0)
    manager.save(1, marked(1))
    LocalStorage.open, LocalStorage.entries = late_open, late_entries
    manager.save(2, marked(2))
    asked.clear()
    manager.restore(state)
    assert_same(state, marked(2))


def test_files_that_become_visible_late_are_not_damage(run):
    on_ranks(2, see_files_late, run)


def save_in_subgroups_from_a_thread(rank, root):
    groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    with pytest.raises(ValueError, match="belongs to"):
        CheckpointManager(root, group=groups[1 - rank % 2])
    manager, total = CheckpointManager(root / str(rank % 2), group=groups[rank % 2]), torch.zeros(1)
    state = {"model": make_model(rank % 2), "rank": rank}
    with ThreadPoolExecutor(1) as background:
        saves = [background.submit(manager.save, step, state) for step in range(5)]
        for _ in range(50):
            dist.all_reduce(total, group=groups[rank % 2])
    assert [save.result().step for save in saves] == list(range(5))
    assert manager.load()["rank"] == rank
    return str(failure_of(lambda: manager.save(9, {"a": threading.Lock() if rank > 1 else 0})))[:6]


def test_subgroups_and_background_threads_beside_the_trainings_collectives(tmp_path):
    assert on_ranks(4, save_in_subgroups_from_a_thread, tmp_path) == ["rank 2", "rank 3"] * 2


def race(rank, root):
    """Rank 0 keeps rewriting what rank 1 reads, with nothing between them."""
    manager, seen = CheckpointManager(root / "run", keep=Last(1)), set()
    for step in range(20):
        manager.save(step, marked(step))
        assert manager.load()["mark"] == step
    if rank == 0:
        ckptkit.save([torch.zeros(300_000)], root / "model.pt")
    dist.barrier()
    for version in range(1, 51) if rank == 0 else ():
        ckptkit.save([torch.full((300_000,), version) for _ in range(3)], root / "model.pt")
    while rank == 1 and 50 not in seen:
        (value,) = torch.cat(ckptkit.load(root / "model.pt")).unique().tolist()
        seen.add(value)
    return seen


def test_the_race_between_a_writing_and_a_reading_rank(tmp_path):
    assert len(on_ranks(2, race, tmp_path)[1]) > 1


class CountingStore:
    def __init__(self, store, calls):
        self.store, self.calls = store, calls

    def clone(self):
        return CountingStore(self.store, self.calls)

    def __getattr__(self, name):
        def counted(*arguments):
            self.calls[name] += 1
            return getattr(self.store, name)(*arguments)

        return counted


def on_threads(server, size, work):
    clients = [CountingStore(dist.TCPStore("127.0.0.1", server.port), Counter()) for _ in range(size)]

    def run(rank):
        with open_collective(Mailbox(clients[rank], 60), "test", rank, list(range(size)), 60) as call:
            return work(call)

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, reversed(range(size))))[::-1], [client.calls.total() for client in clients]


@pytest.fixture
def server():
    return dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)


def test_a_store_that_cannot_be_cloned_is_never_blocked(server, monkeypatch):
    def refuse(*arguments):
        raise NotImplementedError

    monkeypatch.setattr(CountingStore, "clone", refuse)
    monkeypatch.setattr(CountingStore, "wait", refuse, raising=False)
    assert on_threads(server, 3, lambda call: call.scatter(call.gather(call.rank)))[0] == [0, 1, 2]


def test_round_trips_do_not_grow_with_the_ranks_and_no_key_stays(server):
    def work(call):
        return call.scatter([report * 2 for report in call.gather(call.rank)])

    few, many = on_threads(server, 2, work), on_threads(server, 24, work)
    assert many[0] == list(range(0, 48, 2))
    assert many[1][0] == few[1][0] and max(many[1][1:]) == few[1][1]
    assert server.num_keys() == 0


def test_messages_beyond_the_stores_limit(server):
    text = os.urandom(9 << 20).hex()
    replies, _ = on_threads(server, 2, lambda call: call.scatter(call.gather(text if call.rank else "")[::-1]))
    assert replies == [text, ""]
    assert on_threads(server, 2, lambda call: (call.gather(None), call.broadcast(text))[1])[0] == [text, text]


def test_a_call_that_a_dead_rank_0_left_open_does_not_trap_the_next(server):
    Mailbox(server, 60).put({"open": "stale"})

    def work(call):
        while call.is_leader and not server.check(["ckptkit/stale/0/report/1"]):
            time.sleep(0.01)
        return call.scatter(call.gather(call.rank + 5))

    assert on_threads(server, 2, work)[0] == [5, 6]


def torchrun(*arguments):
    command = [*TORCHRUN, "--nproc-per-node=2"]
    options = {"cwd": ROOT, "text": True, "capture_output": True, "env": os.environ | NO_NAME_LOOKUPS}
    result = subprocess.run([*command, *map(str, arguments)], timeout=300, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.slow
def test_a_torchrun_job_that_loses_a_worker_finishes_bit_for_bit(tmp_path):
    output = torchrun("--max-restarts=1", "-m", "tests.elastic_job", tmp_path)
    assert "attempt 1 resumes after step 2" in output and "same as uninterrupted" in output


@pytest.mark.parametrize("example", ["ddp.py", "fsdp2.py"])
@pytest.mark.examples
def test_the_examples(run, example):
    assert "step 100" in torchrun(ROOT / "examples" / example, run)
    assert ckptkit.verify(run).resume_from.step == 100
