"""The datasets and stages inside an iterable dataset, and what a resume must know about those of other libraries."""

import random
from typing import Any

from torch.utils.data import IterableDataset

from ckptkit.data.attributes import attributes_of
from ckptkit.state.libraries import is_instance, loaded_class
from ckptkit.state.loaders import is_of_datasets_library


class _GivenGenerator(random.Random):
    """The generator that ckptkit gave to a stage of webdataset, in place of one seeded by the clock."""


def parts_of(dataset: Any) -> list[Any]:
    """The dataset, the iterable datasets that it wraps, and the stages of webdataset's pipelines among them."""
    parts = [dataset]
    for part in parts:
        if is_instance(part, "webdataset.pipeline", "DataPipeline"):
            inner = part.pipeline
        else:
            inner = [each for value in attributes_of(part).values() for each in _datasets_in(value)]
        parts += [each for each in inner if not any(each is known for known in parts)]
    return parts


def _datasets_in(value: Any) -> list[Any]:
    items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
    is_of_datasets = isinstance(next(iter(items), None), IterableDataset)  # a long list of data is not gone through
    return [each for each in items if isinstance(each, IterableDataset)] if is_of_datasets else []


def is_cut_by_accelerate(dataset: Any) -> bool:
    """Whether every rank reads the same stream, and keeps its share of it."""
    return is_instance(dataset, "accelerate.data_loader", "IterableDatasetShard")


def declared_rank(parts: list[Any]) -> int | None:
    """Whose part of the data a stream says it is. Ranks that share a model's layers have the same."""
    holders = (attributes_of(part).get("_distributed") or part for part in parts)
    return next((rank for each in holders if type(rank := attributes_of(each).get("rank")) is int), None)


def unshare_epochs(parts: list[Any]) -> None:
    """The `datasets` library keeps the epoch in memory that all workers share. Give this worker its own."""
    for part in filter(is_of_datasets_library, parts):
        part._epoch = part.epoch


def forget_loaded_states(parts: list[Any]) -> None:
    """The `datasets` library would begin every later pass at the state that it was once given."""
    for part in filter(is_of_datasets_library, parts):
        part.load_state_dict({})


def webdataset_seeds(parts: list[Any]) -> dict[int, Any]:
    """By part, the seeds of webdataset's shuffles. It draws that of the shards anew in each process."""
    seeds = {index: settings.get("seed") for index, settings in _shuffles(parts).items()}
    return {index: seed for index, seed in seeds.items() if seed is not None}


def seed_webdataset(parts: list[Any], seeds: dict[int, Any], epoch: int, fresh_seed: int) -> None:
    """Make webdataset's stages follow from these values, and not from the clock or a count of their own passes."""
    for index, settings in _shuffles(parts).items():
        if index in seeds:
            settings["seed"] = seeds[index]
        elif settings.get("seed") is None and type(settings.get("rng")) in (type(None), _GivenGenerator):
            settings["rng"] = _GivenGenerator(fresh_seed + index)
    for index, part in enumerate(parts):
        if is_instance(part, "webdataset.filters", "detshuffle"):
            part.epoch = epoch - 1
        elif is_instance(part, "webdataset.shardlists", "ResampledShards"):
            part.epoch = epoch - 1
            if not part.deterministic or hasattr(part, "_has_given_seed"):
                part.seed, part.deterministic, part._has_given_seed = fresh_seed + index, True, True


def _shuffles(parts: list[Any]) -> dict[int, dict[str, Any]]:
    """By part, the settings of webdataset's shuffles."""
    found = {}
    for index, part in enumerate(parts):
        if is_instance(part, "webdataset.filters", "detshuffle"):
            found[index] = vars(part)
        elif _is_plain_shuffle(part):
            found[index] = part.kw
    return found


def _is_plain_shuffle(part: Any) -> bool:
    if not is_instance(part, "webdataset.filters", "FilterFunction"):
        return False
    return part.f is loaded_class("webdataset.filters", "_shuffle") and len(part.args) <= 2  # a third is its generator
