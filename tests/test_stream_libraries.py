"""ResumableLoader on the streams of the `datasets` library and of webdataset, from local files."""

import json
import multiprocessing
import random
import shutil
from functools import partial

import pytest
import torch.distributed as dist
from torch.utils.data import IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from ckptkit import CheckpointManager, UnsupportedStateError
from tests.ranks import on_ranks
from tests.streams import WORKERS, assert_resumes, noise, take, wrap

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated", "ignore:This DataLoader will create")

SHARDS, ROWS = 4, 24


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    import webdataset

    folder = tmp_path_factory.mktemp("shards")
    for shard in range(SHARDS):
        numbers = range(shard * ROWS, (shard + 1) * ROWS)
        (folder / f"{shard}.jsonl").write_text("".join(json.dumps({"i": i}) + "\n" for i in numbers))
        with webdataset.TarWriter(str(folder / f"{shard}.tar")) as writer:
            for i in numbers:
                writer.write({"__key__": f"{i:03}", "cls": i})
    return folder


def from_json(folder):
    """Through the reader itself: `load_dataset` would report to the hub."""
    from datasets.distributed import split_dataset_by_node
    from datasets.io.json import JsonDatasetReader

    names = sorted(map(str, folder.glob("*.jsonl")))
    stream = JsonDatasetReader(names, streaming=True, cache_dir=str(folder / "cache")).read()
    return split_dataset_by_node(stream, dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else stream


def augment(row):
    return {"i": row["i"], "noise": noise()}


def interleaved(folder):
    import datasets

    first = from_json(folder)
    return datasets.interleave_datasets([first, first.map(lambda row: {"i": -row["i"]})], [0.7, 0.3], seed=0)


class Pairs(IterableDataset):
    """A wrapper that passes the state on, and not the epoch."""

    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return (augment(row) for row in self.inner)

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


def from_tars(folder, **options):
    import webdataset

    names = sorted(map(str, folder.glob("*.tar")))
    return webdataset.WebDataset(names, nodesplitter=webdataset.split_by_node, **options).decode()


def labelled(pipeline):
    return pipeline.map(lambda sample: augment({"i": sample["cls"]}))


STREAMS = {
    "plain": from_json,
    "shuffled": lambda folder: from_json(folder).shuffle(seed=0, buffer_size=20).map(augment),
    "shuffled shards": lambda folder: from_json(folder).shuffle(seed=0, buffer_size=1, max_buffer_input_shards=1),
    "mapped": lambda folder: from_json(folder).map(augment),
    "mapped in batches": lambda folder: from_json(folder).map(lambda rows: rows, batched=True, batch_size=10),
    "interleaved": interleaved,
    "wrapped": lambda folder: Pairs(from_json(folder)),
    "wrapped mixed shards": lambda folder: Pairs(from_json(folder).shuffle(seed=0, buffer_size=1)),
    "wrapped shuffled": lambda folder: Pairs(from_json(folder).shuffle(seed=0, buffer_size=20)),
    "tars": lambda folder: labelled(from_tars(folder, shardshuffle=False)),
    "shuffled tars": lambda folder: labelled(from_tars(folder, shardshuffle=4).shuffle(20)),
    "detshuffled tars": lambda folder: labelled(from_tars(folder, shardshuffle=4, detshuffle=True)),
    "resampled tars": lambda folder: labelled(from_tars(folder, shardshuffle=False, resampled=True)).with_epoch(48),
}
DRAWN = ("interleaved", "resampled tars")


def items_of(kind, folder, workers, batch_size=4):
    def build(seed):
        random.seed(seed)  # webdataset draws the seed of its shards from it
        return wrap(STREAMS[kind](folder), workers, batch_size, seed=seed)

    epochs = assert_resumes(build)
    return [[i for batch in epoch for i in batch["i"]] for epoch in epochs]


@pytest.mark.parametrize(
    "workers", [pytest.param(name, marks=pytest.mark.slow if WORKERS[name] else []) for name in WORKERS]
)
@pytest.mark.parametrize("kind", STREAMS)
def test_a_librarys_stream_resumes_exactly(files, kind, workers):
    first, second = items_of(kind, files, workers)
    assert kind in DRAWN or sorted(first) == sorted(second) == list(range(SHARDS * ROWS))
    assert kind not in ("shuffled", "shuffled tars", "resampled tars") or first != second


def ranked_job(rank, folder):
    multiprocessing.set_start_method("fork", force=True)  # as under torchrun
    kinds = ("shuffled", "mapped", "shuffled tars")
    return [items_of(kind, folder, workers, 2)[0] for kind, workers in zip(kinds, WORKERS, strict=True)]


@pytest.mark.slow
def test_streams_that_are_split_by_node(files):
    for first, second in zip(*on_ranks(2, ranked_job, files), strict=True):
        assert sorted(first + second) == list(range(SHARDS * ROWS))


@pytest.mark.parametrize("kind", ["plain", "shuffled shards", "mapped", "mapped in batches", "interleaved", "wrapped"])
@pytest.mark.parametrize(("workers", "buffer"), [("no workers", None), ("workers", 16)])
def test_the_state_of_a_datasets_stream_spares_reading_it_again(files, manager, caplog, kind, workers, buffer):
    build = partial(wrap, workers=workers, shuffle_buffer=buffer)
    take(loader := build(STREAMS[kind](files)), 19)
    manager.save(1, {"data": loader})
    manager.restore({"data": (resumed := build(STREAMS[kind](files)))})
    assert take(resumed.cycle(), 30) == take(loader.cycle(), 30) and "again" not in caplog.text


def test_shards_may_be_staged_elsewhere(files, tmp_path):
    take(loader := wrap(from_tars(files, shardshuffle=False)), 5)
    resumed = wrap(from_tars(shutil.copytree(files, tmp_path / "staged"), shardshuffle=False))
    resumed.load_state_dict(loader.state_dict())
    assert take(resumed, 1)[0]["cls"] == [20, 21, 22, 23]


def test_torchdatas_loader_is_refused_only_if_it_would_lose_a_shuffle_buffer(files, run):
    state = {"data": StatefulDataLoader(STREAMS["shuffled"](files), 4)}
    with CheckpointManager(run) as manager:
        for begin in (lambda: manager.save(1, state), lambda: next(manager.steps(state, 9))):
            with pytest.raises(UnsupportedStateError, match=r"ResumableLoader\(DataLoader.*shuffle_buffer=20"):
                begin()
        assert not manager.checkpoints()
        take(batches := iter(loader := StatefulDataLoader(STREAMS["mapped"](files), 4)), 3)
        manager.save(1, {"data": loader})
        expected = take(batches)
        manager.restore({"data": (loader := StatefulDataLoader(STREAMS["mapped"](files), 4))})
        assert take(loader) == expected
