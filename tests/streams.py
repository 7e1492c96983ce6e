"""Hand-written iterable datasets, and a check that a loader resumes exactly."""

import io
import random
from itertools import count, islice

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from ckptkit import ResumableLoader

WORKERS = {
    "no workers": {},
    "workers": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
}


def noise():
    return random.random() + np.random.rand() + torch.rand(()).item()


def share():
    worker = get_worker_info()
    return (worker.id, worker.num_workers) if worker else (0, 1)


class Numbers(IterableDataset):
    """It has no state. The first worker has more to give than the second."""

    reads = 0

    def __init__(self, length=90, rank=0):
        self.length, self.rank, self.epoch = length, rank, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def items(self, first):
        worker, workers = share()
        for index in count(first) if self.length is None else range(first, self.length // (1 + worker) // workers):
            Numbers.reads += 1
            yield torch.tensor([index, worker, self.rank, self.epoch, noise()])

    def __iter__(self):
        return self.items(0)


class Counted(Numbers):
    """Its state is whole. After a pass that state is the end's, and a loaded one holds for one pass."""

    done = first = 0

    def __iter__(self):
        self.done, self.first = self.first, 0
        for item in self.items(self.done):
            self.done += 1
            yield item

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.first = state["done"]


class Packer(IterableDataset):
    """It packs tokens across documents and across epochs, which it counts itself."""

    def __init__(self):
        self.document, self.passes, self.tokens, self.generator = 0, 0, [], random.Random(0)

    def __iter__(self):
        while self.document < 60 // share()[1] or len(self.tokens) >= 7:
            if len(self.tokens) >= 7:
                row, self.tokens = self.tokens[:7], self.tokens[7:]
                yield torch.tensor([*row, self.passes, self.generator.random(), noise()])
            else:
                self.document += 1
                self.tokens += [self.document * 2 + share()[0]] * (3 + self.document * 5 % 17)
        self.document, self.passes = 0, self.passes + 1

    def state_dict(self):
        return {"document": self.document, "passes": self.passes, "tokens": self.tokens}

    def load_state_dict(self, state):
        vars(self).update(state)


class ForgetfulPacker(Packer):
    def state_dict(self):
        return {"document": self.document, "passes": self.passes}


class PlainPacker(IterableDataset):
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __iter__(self):
        tokens = []
        for document in range(share()[0], 60, share()[1]):
            tokens += [document] * int(self.generator.integers(3, 20))
            while len(tokens) >= 7:
                yield torch.tensor([*tokens[:7], noise()])
                del tokens[:7]


class CountingPasses(IterableDataset):
    """It has no state, and takes each pass's order from a count of its own."""

    def __init__(self):
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(random.Random(self.passes).sample(range(90), 90)[share()[0] :: share()[1]])


class Buffered(Counted):
    """It shuffles within a buffer that its state leaves out."""

    def __iter__(self):
        buffer = []
        for item in super().__iter__():
            buffer.append(item)
            if len(buffer) == 3:
                yield buffer.pop(random.randrange(3))
        yield from buffer


class Unrepeatable(IterableDataset):
    def __iter__(self):
        while True:
            yield random.SystemRandom().random()


def wrap(dataset, workers="no workers", batch_size=4, **options):
    return ResumableLoader(DataLoader(dataset, batch_size, **WORKERS[workers]), **options)


def plain(batch):
    if isinstance(batch, dict):
        return {key: plain(value) for key, value in batch.items()}
    return batch.tolist() if isinstance(batch, torch.Tensor) else batch


def take(batches, number=None):
    return [plain(batch) for batch in islice(batches, number)]


def stored(state):
    """The state as a loader that runs no code gives it back."""
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def assert_resumes(build):
    """Resume a chain of new loaders: early, in mid-epoch, around an epoch's last batch and in the next epoch.

    Gives the first two epochs.
    """
    whole = build(seed=1)
    epochs = [take(whole), take(whole)]
    expected, length = [*epochs[0], *epochs[1], *take(whole, 3)], len(epochs[0])
    assert length > 10
    seen, loader = [], build(seed=1)
    for stop in (1, length - 4, length - 1, length, length + 2, 2 * length - 2, len(expected)):
        seen += take(loader.cycle(), stop - len(seen))
        assert seen == expected[:stop], stop
        state, loader = stored(loader.state_dict()), build(seed=stop + 1)
        loader.load_state_dict(state)
        assert stop != length or loader.epoch == 1
    return epochs
