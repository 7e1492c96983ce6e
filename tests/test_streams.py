"""ResumableLoader on hand-written iterable datasets."""

import gc
import logging
import os
import pickle
import random
import signal
import time
import warnings
from dataclasses import dataclass
from functools import partial
from multiprocessing import active_children, set_start_method

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from ckptkit import CheckpointManager, CheckpointWarning, ResumableLoader, StateMismatchError
from ckptkit.data.loader import lenient_loader
from tests import streams
from tests.ranks import on_ranks
from tests.streams import WORKERS, Counted, Numbers, Packer, Unrepeatable, assert_resumes, take, wrap

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

DATASETS = [Numbers, Counted, Packer, streams.ForgetfulPacker, streams.PlainPacker, streams.Buffered]
DATASETS += [streams.CountingPasses]
SETTINGS = [
    pytest.param(dataset, workers, buffer, marks=[] if is_quick else pytest.mark.slow)
    for dataset in DATASETS
    for workers in WORKERS
    for buffer in (None, 10)
    for is_quick in [workers == "no workers" or (dataset, buffer) == (Packer, None)]
]


@pytest.mark.parametrize(("dataset", "workers", "buffer"), SETTINGS)
def test_a_stream_resumes_exactly(dataset, workers, buffer):
    first, second = assert_resumes(lambda seed: wrap(dataset(), workers, 3, seed=seed, shuffle_buffer=buffer))
    assert first != second or (dataset, workers, buffer) == (streams.CountingPasses, "workers", None)


@pytest.mark.parametrize("dataset", DATASETS)
@pytest.mark.parametrize("batch_size", [None, 2])
def test_a_running_loader_goes_back_to_any_batch(dataset, batch_size):
    batches = (loader := wrap(dataset(), batch_size=batch_size)).cycle()
    states, expected = zip(*((loader.state_dict(), take(batches, 1)[0]) for _ in range(112)), strict=True)
    for done in range(99, -1, -9):
        loader.load_state_dict(states[done])
        assert take(batches, 12) == list(expected[done : done + 12])


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("workers", [0, 2])
def test_the_batches_are_those_of_the_plain_loader(workers, drop_last):
    plain = DataLoader(Numbers(), 4, num_workers=workers, drop_last=drop_last)
    loader = ResumableLoader(plain)
    batches = [*take(loader, 3), *take(loader)]
    assert [[row[:4] for row in batch] for batch in batches] == [batch[:, :4].tolist() for batch in plain]
    assert len({row[4] for batch in batches for row in batch}) == sum(map(len, batches))


@pytest.mark.parametrize(("buffer", "most"), [(None, 32), (200, 200)])
def test_a_dataset_with_state_is_read_only_from_near_its_position(manager, caplog, buffer, most):
    state = {"data": wrap(Counted(None), shuffle_buffer=buffer)}
    take(state["data"], 333)
    manager.save(1, state)
    expected, Numbers.reads = take(state["data"], 60), 0
    manager.restore(state := {"data": wrap(Counted(None), shuffle_buffer=buffer)})
    assert 0 < Numbers.reads <= most and "again" not in caplog.text
    assert take(state["data"], 60) == expected
    assert len(pickle.dumps(state["data"].state_dict())) < 12_000


@pytest.mark.parametrize("dataset", [Numbers, streams.Buffered])
def test_reading_again_is_logged_with_the_fast_way(caplog, dataset):
    take(loader := wrap(dataset()), 15)
    with caplog.at_level(logging.WARNING):
        wrap(dataset()).load_state_dict(loader.state_dict())
    assert "reading 15 batches of epoch 0 again" in caplog.text and "shuffle_buffer=N" in caplog.text


@pytest.mark.parametrize(("buffer", "batch_size"), [(20, 4), (22, 4), (3, 8)])
def test_the_shuffle_buffer_moves_each_item_within_its_reach(buffer, batch_size):
    loader = wrap(Numbers(), batch_size=batch_size, shuffle_buffer=buffer, seed=0)
    first, second = ([row[0] for batch in take(loader) for row in batch] for _ in range(2))
    assert sorted(first) == sorted(second) == list(range(90)) != first != second
    assert max(abs(place - item) for place, item in enumerate(first)) < buffer


def test_no_global_generator_moves():
    loader = wrap(Counted())
    before = (random.getstate(), np.random.get_state()[2], torch.get_rng_state().tolist())
    take(loader, 12)
    loader.load_state_dict(loader.state_dict())
    take(loader)
    assert (random.getstate(), np.random.get_state()[2], torch.get_rng_state().tolist()) == before


@pytest.mark.slow
def test_a_spawned_worker_resumes_too():
    take(loader := ResumableLoader(DataLoader(Packer(), 4, num_workers=1)), 14)
    resumed = ResumableLoader(DataLoader(Packer(), 4, num_workers=1, multiprocessing_context="spawn"))
    resumed.load_state_dict(loader.state_dict())
    assert take(resumed) == take(loader)


class SeededByWorker(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        return iter([torch.tensor([worker.seed - worker.id, self.offset])] * 6)


def set_offset(number):
    get_worker_info().dataset.offset = random.randrange(10**9)


def test_what_workers_take_from_their_seeds_comes_back_and_they_outlive_a_notice():
    def build():
        return ResumableLoader(DataLoader(SeededByWorker(), None, worker_init_fn=set_offset, **WORKERS["persistent"]))

    first = take(loader := build())
    take(loader, 3)
    others = set(active_children())
    (resumed := build()).load_state_dict(loader.state_dict())
    workers = set(active_children()) - others
    assert len(workers) == 2
    for worker in workers:
        os.kill(worker.pid, signal.SIGUSR1)
    rest = take(loader)
    assert take(resumed) == rest and len({row[0] for row in rest}) == 1 and rest[0][0] != first[0][0]


@pytest.mark.parametrize(
    ("before", "after", "reason"),
    [
        (partial(wrap, Counted()), partial(wrap, Counted(), "workers"), "num_workers was 0 and is 2"),
        (partial(wrap, Counted()), partial(wrap, Counted(), batch_size=2), "batch_size was 4 and is 2"),
        (partial(wrap, Counted()), partial(wrap, Counted(), shuffle_buffer=8), "shuffle_buffer was None and is 8"),
        (partial(wrap, Counted()), partial(wrap, Counted(20)), "other batches"),
        (partial(wrap, Unrepeatable()), partial(wrap, Unrepeatable()), "other batches"),
        (partial(wrap, range(99)), partial(wrap, Numbers()), "map-style"),
    ],
)
def test_a_position_that_means_nothing_raises_or_begins_the_next_epoch(manager, before, after, reason):
    take(loader := before(), 12)
    manager.save(1, {"data": loader})
    with pytest.raises(StateMismatchError, match=f"after batch 12 of epoch 0: .*{reason}.*exact=False"):
        manager.restore({"data": after()})
    with pytest.warns(CheckpointWarning, match=f"{reason}.*starts epoch 1"):
        manager.restore({"data": (loader := after(exact=False))})
    assert (loader.epoch, loader.state_dict()["batch"], len(take(loader, 2))) == (1, 0, 2)


def test_a_loader_that_has_not_begun_takes_any_number_of_workers():
    (loader := wrap(Numbers(), seed=2)).load_state_dict(wrap(Numbers(), "workers", seed=1).state_dict())
    assert take(loader) == take(wrap(Numbers(), seed=1))


class Replay(IterableDataset):
    def __init__(self):
        self.memory = []

    def __iter__(self):
        while True:
            yield random.choice(self.memory)


def test_a_lenient_loader_lets_a_replay_buffer_go_on_with_new_draws():
    loader = lenient_loader(DataLoader(first := Replay(), 4))
    first.memory += range(1000)
    seen = take(loader, 5)
    resumed = lenient_loader(DataLoader(second := Replay(), 4))
    with pytest.warns(CheckpointWarning, match="goes on as it would without ckptkit"):
        resumed.load_state_dict(loader.state_dict())
    second.memory += range(1000)
    assert take(resumed, 5) != seen
    with pytest.raises(IndexError):  # a failure to read is no reason to skip an epoch
        wrap(Replay(), exact=False).load_state_dict(loader.state_dict())


def test_a_batch_that_failed_is_made_again():
    failures = [OSError("gone")]

    def collate(items):
        if items[0][0] == 48 and failures:
            raise failures.pop()
        return torch.stack(items)

    loader, seen = ResumableLoader(DataLoader(Counted(), 4, collate_fn=collate), seed=0), []
    with pytest.raises(OSError, match="gone"):
        for batch in loader:
            seen.append(batch.tolist())
    assert seen + take(loader) == take(wrap(Counted(), seed=0))


def test_a_pass_ends_with_its_loader_and_is_not_left_to_the_collector():
    ended = []

    class Closing(IterableDataset):
        def __iter__(self):
            try:
                yield from range(99)
            finally:
                ended.append(True)

    gc.disable()
    try:
        take(wrap(Closing()), 1)
        assert ended
    finally:
        gc.enable()


@dataclass
class Sample:
    value: object


class Repeating(IterableDataset):
    def __init__(self, item):
        self.item = item

    def __iter__(self):
        return iter([self.item] * 3)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: torch.tensor([[n, 1], [2, 3]]).t(),
        lambda n: torch.tensor(n, dtype=torch.bfloat16),
        lambda n: torch.tensor([0, n]).to_sparse(),
        lambda n: torch.ones(n - 1, 2),
        lambda n: np.array([str(n), None]),
        lambda n: {"text": [f"{n}"], "other": {1, "a"}},
        lambda n: Sample((np.float32(n), b"")),
    ],
)
def test_a_change_is_seen_in_any_kind_of_batch(make):
    def build(number):
        return ResumableLoader(DataLoader(Repeating(make(number)), None, collate_fn=lambda item: item))

    next(iter(loader := build(1)))
    build(1).load_state_dict(loader.state_dict())
    with pytest.raises(StateMismatchError, match="other batches"):
        build(2).load_state_dict(loader.state_dict())


def test_bad_options():
    for dataset, options, message in (
        (Numbers(), {"shuffle_buffer": 0}, "at least 1"),
        (Numbers(), {"shuffle_buffer": 1.5}, "an integer"),
        (Numbers(), {"exact": "no"}, "True or False"),
        (range(9), {"shuffle_buffer": 4}, "shuffle=True"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            wrap(dataset, **options)
    with pytest.raises(StateMismatchError, match="map-style"):
        wrap(range(9)).load_state_dict(wrap(Numbers()).state_dict())
    with pytest.raises(ValueError, match="no batch"):
        next(wrap(Numbers(0)).cycle())


def test_a_later_resume_keeps_the_skip_after_a_loss_spike(run):
    def job(total, spike=None):
        state, used = {"model": torch.nn.Linear(1, 1), "data": wrap(Counted(None), batch_size=1)}, []
        batches = state["data"].cycle()
        with CheckpointManager(run) as manager:
            for step in manager.steps(state, total, every=10):
                used.append((step, int(next(batches)[0, 0])))
                if used[-1][1] == spike:
                    with pytest.warns(CheckpointWarning, match="not restored"):
                        manager.restore({"model": state["model"]})
        return used

    assert job(20, spike=14)[14:] == [(15, 14), *zip(range(11, 21), range(15, 25), strict=True)]
    assert job(22) == [(21, 25), (22, 26)]


def ranked_job(rank, run):
    set_start_method("fork", force=True)  # as under torchrun

    def job(name, total, dataset, workers):
        state = {"data": wrap(dataset(60, rank), workers, seed=0, shuffle_buffer=8)}
        batches = state["data"].cycle()
        return [take(batches, 1)[0] for _ in CheckpointManager(run / name).steps(state, total)]

    for dataset, workers in ((Numbers, "no workers"), (Counted, "persistent")):
        name = dataset.__name__
        expected = job(f"whole-{name}", 22, dataset, workers)
        assert [batch for total in (7, 12, 22) for batch in job(name, total, dataset, workers)] == expected
    return {row[4] for batch in expected for row in batch}


def test_each_rank_resumes_its_own_stream_and_another_number_of_ranks_raises(run):
    first, second = on_ranks(2, ranked_job, run)
    assert not first & second, "their augmentation differs"
    with pytest.raises(StateMismatchError, match=r"ranks was 2 and is 1.*exact=False"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*is read on 1")
        CheckpointManager(run / "Numbers").restore({"data": wrap(Numbers(60), shuffle_buffer=8)})


class Slow(Numbers):
    seconds = 0

    def __iter__(self):
        return (item for item in self.items(0) if not time.sleep(self.seconds))


def job_with_a_slow_rank(rank, run):
    take(loader := wrap(Slow()), 20)
    CheckpointManager(run).save(1, {"data": loader})
    Slow.seconds = 0.1 * rank
    CheckpointManager(run, timeout=4).restore({"data": (resumed := wrap(Slow()))})
    assert take(resumed, 1) == take(loader, 1)


@pytest.mark.slow
def test_ranks_wait_for_one_that_reads_its_stream_again_for_longer_than_the_timeout(run):
    on_ranks(2, job_with_a_slow_rank, run)


def test_workers_that_a_restore_starts_hold_no_checkpoint_open(manager, run):
    take(loader := wrap(Counted(), "workers"), 3)
    manager.save(1, state := {"model": torch.nn.Linear(1, 1), "data": loader})
    manager.restore(state)
    files = [[each.path for each in psutil.Process(worker.pid).open_files()] for worker in active_children()]
    assert len(files) >= 2 and not [path for paths in files for path in paths if path.startswith(f"{run}/step")]


def accelerated_job(rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1")
    from accelerate import Accelerator, DataLoaderConfiguration

    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(dispatch_batches=False))

    def build(seed):
        torch.manual_seed(seed + rank)
        return ResumableLoader(accelerator.prepare(DataLoader(streams.Buffered(96), 4)))

    ends = [accelerator.gradient_state.end_of_dataloader for _ in build(0)]
    assert ends == [False] * 11 + [True]
    return [row[0] for batch in assert_resumes(build)[0] for row in batch]


@pytest.mark.slow
def test_a_stream_that_accelerate_splits():
    first, second = on_ranks(2, accelerated_job)
    assert sorted(first + second) == list(range(96))
