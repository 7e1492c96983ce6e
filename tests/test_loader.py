"""ResumableLoader, and other loaders in a state."""

import random
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import ckptkit
from ckptkit import CheckpointWarning, ResumableLoader, UnsupportedStateError

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated", "ignore:This DataLoader will create")


class Augmenting(data.Dataset):
    epoch = offset = 0

    def __init__(self, length=11):
        self.length, self.loaded = length, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.loaded.append(index)
        return torch.tensor([index + self.offset, self.epoch, random.random(), np.random.rand(), torch.rand(())])

    def set_epoch(self, epoch):
        self.epoch = epoch


class Wandering(data.Sampler):
    """It has no length, and draws as it goes, from its own generator and a global one."""

    def __init__(self):
        self.generator = np.random.default_rng()

    def __iter__(self):
        for _ in range(4):
            yield [int(self.generator.integers(11)), random.randrange(11)]


def noisy_collate(samples):
    return torch.stack(samples) + torch.rand(())


def shift(worker):
    data.get_worker_info().dataset.offset = 100


OPTIONS = {
    "shuffled": lambda: {"batch_size": 3, "shuffle": True},
    "own generator": lambda: {"batch_size": 3, "shuffle": True, "generator": torch.Generator().manual_seed(1)},
    "weighted": lambda: {"batch_size": 2, "sampler": data.WeightedRandomSampler(range(1, 12), 8)},
    "distributed": lambda: {"batch_size": 2, "sampler": data.DistributedSampler(range(16), 2, 1)},
    "batch sampler": lambda: {"batch_sampler": Wandering(), "collate_fn": noisy_collate},
    "unbatched": lambda: {"batch_size": None, "sampler": data.SubsetRandomSampler([1, 3, 5, 7])},
    "workers": lambda: {"batch_size": 3, "shuffle": True, "num_workers": 2},
    "persistent": lambda: {"batch_size": 3, "shuffle": True, "num_workers": 2, "persistent_workers": True},
}


def make(kind="shuffled", seed=None, **more):
    return ResumableLoader(DataLoader(Augmenting(), **OPTIONS[kind]() | more), seed=seed)


def take(batches, count=None):
    return [batch.tolist() for batch in islice(batches, count)]


@pytest.mark.parametrize("kind", OPTIONS)
def test_it_resumes_exactly_after_any_batch(kind):
    loader, expected, states = make(kind), [], []
    for epoch in range(3):
        for batch in loader:
            assert loader.epoch == epoch
            expected.append(batch.tolist())
            states.append(loader.state_dict())
    assert len(expected) == 12 and expected[:4] != expected[4:8] and loader.state_dict() == states[-1]
    for done, state in enumerate(states[:7], 1):
        resumed = make(kind)
        batches = resumed.cycle()
        resumed.load_state_dict(state)
        assert resumed.epoch == done // 4
        assert take(resumed) + take(batches, 4) == expected[done : done // 4 * 4 + 8]


def test_batches_do_not_depend_on_the_workers():
    expected = take(make(seed=5).cycle(), 9)
    assert sorted(row[0] for batch in expected[4:8] for row in batch) == list(range(11))
    assert [batch[0][1] for batch in expected] == [0] * 4 + [1] * 4 + [2]
    assert len({value for batch in expected for row in batch for value in row[2:]}) == 25 * 3
    for more in ({"num_workers": 3}, {"num_workers": 1, "multiprocessing_context": "forkserver"}):
        assert take(make("persistent", 5, **more).cycle(), 9) == expected
    assert take(make(seed=6), 1) != expected[:1] and take(make(), 1) != take(make(), 1)


def test_ranks_share_an_epoch_and_differ_in_their_augmentation():
    samplers = [data.DistributedSampler(range(8), 2, rank) for rank in (0, 1)]
    loaders = [make("distributed", 0, sampler=sampler) for sampler in samplers]
    epochs = [torch.cat([*loaders[0], *loaders[1]]) for _ in range(2)]
    assert all(sorted(each[:, 0].tolist()) == list(range(8)) and len(each[:, 2].unique()) == 8 for each in epochs)
    assert epochs[0][:, 0].tolist() != epochs[1][:, 0].tolist()


def test_skipped_batches_are_not_loaded_and_no_global_generator_moves():
    dataset = Augmenting(3000)
    loader = ResumableLoader(DataLoader(dataset, 2, shuffle=True))
    before = (random.getstate(), np.random.get_state()[2], torch.get_rng_state().tolist())
    take(loader, 700)
    state, expected = loader.state_dict(), take(loader, 2)
    dataset.loaded.clear()
    loader.load_state_dict(state)
    assert take(loader, 2) == expected and len(dataset.loaded) == 4
    assert (random.getstate(), np.random.get_state()[2], torch.get_rng_state().tolist()) == before


@pytest.mark.parametrize("kind", ["shuffled", "persistent"])
def test_a_running_cycle_follows_a_restore(manager, kind):
    state = {"data": make(kind)}
    batches = state["data"].cycle()
    take(batches, 3)
    manager.save(1, state)
    expected = take(batches, 6)
    for count in (1, 6):
        manager.restore(state)
        assert take(batches, count) == expected[:count]


def test_a_workers_own_set_up_sees_its_own_dataset():
    assert all(batch[:, 0].min() >= 100 for batch in make("workers", worker_init_fn=shift))


def test_another_length_goes_on_from_the_same_share_with_a_warning():
    loader, halved = make(batch_size=1), make(batch_size=2)
    take(loader, 6)
    with pytest.warns(ckptkit.CheckpointWarning, match="had 11 batches .* has 6 now"):
        halved.load_state_dict(loader.state_dict())
    assert take(halved, 1)[0][0][0] == take(loader, 1)[0][0][0]


def test_a_state_of_the_first_releases_goes_on_as_it_did_there():
    loader = make()
    loader.load_state_dict({"seed": 5, "epoch": 1, "batch": 2, "batches": 4})
    expected = [[(4, 0.535), (8, 0.893), (1, 0.742)], [(5, 0.735), (6, 0.38)]]
    assert [[(row[0], round(row[2], 3)) for row in batch] for batch in take(loader)] == expected


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(torch.arange(20))


def test_what_it_cannot_wrap_gets_the_way_forward(manager):
    for loader, advice in (
        (DataLoader(data.datapipes.iter.IterableWrapper([1])), "DataPipe"),
        (StatefulDataLoader(Augmenting()), "as it is"),
        (Augmenting(), "wraps a DataLoader"),
    ):
        with pytest.raises(TypeError, match=advice):
            ResumableLoader(loader)
    with pytest.raises(ValueError, match="no batch"):
        next(make(batch_size=50, drop_last=True).cycle())
    manager.save(1, {"data": make()})
    for call in (lambda state: manager.save(2, state), manager.restore):
        with pytest.raises(UnsupportedStateError, match=r"state\['data'\] .* ckptkit.ResumableLoader"):
            call({"data": DataLoader(Augmenting())})
    with pytest.raises(UnsupportedStateError, match="ResumableLoader"):
        manager.save(2, {"data": DataLoader(Stream())})


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("iterable", [False, True])
def test_torchdatas_loader_works_as_an_entry(manager, workers, iterable):
    def build():
        dataset = Stream() if iterable else torch.arange(20)
        return {"data": StatefulDataLoader(dataset, 2, shuffle=not iterable, num_workers=workers)}

    state = build()
    before = torch.get_rng_state()
    manager.save(0, state)
    assert torch.equal(torch.get_rng_state(), before)
    batches = iter(state["data"])
    take(batches, 3)
    manager.save_async(1, state)
    expected = take(batches), torch.rand(1)
    manager.restore(state := build())
    assert (take(state["data"]), torch.rand(1)) == expected


class Noisy(data.IterableDataset):
    def __iter__(self):
        return (Augmenting()[index] for index in range(8))


class NoisyWithState(data.IterableDataset):
    done = 0

    def __iter__(self):
        while self.done < 8:
            self.done += 1
            yield Augmenting()[self.done]
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("dataset", [Augmenting, Noisy, NoisyWithState])
def test_the_generators_of_torchdatas_workers_come_back(manager, dataset, persistent):
    def build():
        return {"data": StatefulDataLoader(dataset(), 2, num_workers=2, persistent_workers=persistent)}

    state = build()
    take(state["data"])
    batches = iter(state["data"])
    take(batches, 1)  # the second worker has given nothing in this epoch
    manager.save(1, state)
    expected = take(batches, 2)
    manager.save(2, state)
    expected += take(batches) + take(state["data"])
    for step, done in ((1, 0), (2, 2)):
        manager.restore(state := build(), step=step)
        assert take(state["data"]) + take(state["data"]) == expected[done:]


def split_loader(seed, size=12, **options):
    part, _ = data.random_split(range(20), [size, 20 - size], torch.Generator().manual_seed(seed))
    return ResumableLoader(DataLoader(part, 2), **options)


def test_a_split_that_was_drawn_anew_is_refused_unless_the_user_allows_it(manager):
    next(iter(first := split_loader(0)))
    manager.save(1, {"data": first})
    with pytest.raises(ckptkit.StateMismatchError, match=r"random_split.*exact=False"):
        manager.restore({"data": split_loader(1)})
    with pytest.warns(CheckpointWarning, match="random_split"):
        manager.restore({"data": (lenient := split_loader(1, exact=False))})
    assert len(list(lenient)) == 5


def test_a_subset_that_is_the_same_or_is_meant_to_differ_resumes():
    saved = split_loader(0).state_dict()
    shuffled = DataLoader(data.Subset(range(20), torch.cat(list(split_loader(0))).flip(0)), 2)
    for loader in (split_loader(0), split_loader(1, size=14), ResumableLoader(shuffled)):
        loader.load_state_dict(saved)
        assert loader.state_dict()["seed"] == saved["seed"]
    split_loader(1).load_state_dict(saved | {"subset": saved["subset"] | {"ranks": 2}})
    split_loader(1).load_state_dict({name: each for name, each in saved.items() if name != "subset"})
