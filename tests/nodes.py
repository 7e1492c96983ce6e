"""Jobs whose ranks have a directory for each node. One group of processes plays many jobs, one after another."""

import contextlib
import json
import os
import re
import shutil
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import ckptkit
from ckptkit.storage.local import LocalStorage


def new_state(kind, seed=0):
    """A state whose training depends on each rank's own random numbers. `seed` decides only the first weights."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 8))
    torch.manual_seed(seed)
    model[2].reset_parameters()
    if kind.startswith("trainable"):
        model[0].requires_grad_(False)
    if kind.endswith("ddp"):
        model = nn.parallel.DistributedDataParallel(model)
    elif kind != "files":
        fully_shard(model, mesh=_mesh(init_device_mesh, kind))
    trained = [each for each in model.parameters() if each.requires_grad]
    state = {"model": model, "optimizer": torch.optim.AdamW(trained, 0.01)}
    torch.manual_seed(100 * seed + dist.get_rank())
    return state


_meshes = {}


def _mesh(make, kind):
    if (is_hybrid := kind == "hsdp") not in _meshes:
        size = dist.get_world_size()
        shape, names = ((2, size // 2), ("replicate", "shard")) if is_hybrid else ((size,), ("shard",))
        _meshes[is_hybrid] = make("cpu", shape, mesh_dim_names=names)
    return _meshes[is_hybrid]


def to_save(kind, state):
    """With "files", a tool writes each rank's state to a file of its own, and on every rank the same configuration."""

    def save(folder):
        contents = {name: each.state_dict() for name, each in state.items()}
        torch.save({**contents, "bulk": torch.ones(1_100_000)}, f"{folder}/rank{dist.get_rank()}.pt")
        Path(folder, "config.json").write_text("{}")

    def load(folder):
        assert len(os.listdir(folder)) == dist.get_world_size() + 1
        contents = torch.load(f"{folder}/rank{dist.get_rank()}.pt")
        for name, each in state.items():
            each.load_state_dict(contents[name])

    if kind == "files":
        return {"tool": ckptkit.Files(save, load)}
    return {**state, "model": ckptkit.Trainable(state["model"])} if kind.startswith("trainable") else state


def train_step(state):
    state["optimizer"].zero_grad()
    state["model"](torch.randn(4, 8)).square().mean().backward()
    state["optimizer"].step()


def values(state):
    """What this rank has of the weights and the moments, and its next random number, as plain lists."""
    moments = [each for moments in state["optimizer"].state.values() for each in moments.values()]
    tensors = [*state["model"].parameters(), *moments]
    return [getattr(each, "_local_tensor", each).tolist() for each in tensors], torch.get_rng_state().tolist()


def steps_in(directory):
    return sorted(int(each.parent.name.split("-")[1]) for each in Path(directory).glob("step-*/manifest.json"))


def files_in(folder):
    return {each.name for each in Path(folder).iterdir() if not each.name.startswith(".")}


def listed_files(folder):
    return json.loads((Path(folder) / "manifest.json").read_bytes())["manifest"]["files"]


def flip_bit(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


@contextlib.contextmanager
def together():
    """A block that all ranks enter and leave together. It gives True on rank 0."""
    dist.barrier()
    yield dist.get_rank() == 0
    dist.barrier()


@contextlib.contextmanager
def expecting(*patterns):
    """Collect ckptkit's warnings. Each must match a pattern, and the list that it gives has their texts."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ckptkit.CheckpointWarning)
        yield texts
    texts += [str(each.message) for each in caught if each.category is ckptkit.CheckpointWarning]
    assert all(any(re.search(pattern, text) for pattern in patterns) for text in texts), texts


@contextlib.contextmanager
def watching(method, callback):
    """Call `callback` with the path before each use of a method of the local storage, in this process."""
    real = getattr(LocalStorage, method)
    setattr(LocalStorage, method, lambda self, path, *more, **named: callback(path) or real(self, path, *more, **named))
    try:
        yield
    finally:
        setattr(LocalStorage, method, real)


class Cluster:
    """The directories under `root`: one for each node, by a letter, and the mirror. `nodes` has each rank's letter."""

    def __init__(self, root, kind, **options):
        self.root, self.kind, self.mirror = root, kind, root / "mirror"
        self.options = {"mirror": self.mirror, "timeout": 30, **options}

    def directory(self, nodes):
        return self.root / nodes[dist.get_rank()]

    def manager(self, nodes, **options):
        return ckptkit.CheckpointManager(self.directory(nodes), shared=False, **self.options | options)

    def train(self, nodes, total, seed=0, **options):
        """Run a job to its end. Returns the step that it went on from, and its values."""
        state, first = new_state(self.kind, seed), total + 1
        with together(), self.manager(nodes, **options) as manager:
            for step in manager.steps(to_save(self.kind, state), total, every=1):
                first = min(first, step)
                train_step(state)
        return first - 1, values(state)

    def copy(self, name, *, without=()):
        """Another cluster with what this one holds, but for some folders."""
        with together() as is_first:
            if is_first:
                shutil.copytree(self.root, self.root.with_name(name))
                for pattern in without:
                    for folder in self.root.with_name(name).glob(pattern):
                        shutil.rmtree(folder)
        other = Cluster(self.root.with_name(name), self.kind, **self.options)
        other.options["mirror"] = other.mirror
        return other


def ahead_of_the_mirror(root, kind, nodes, **options):
    """A cluster whose disks have reached step 4 and whose mirror has step 2, and an unbroken run's values at step 6."""
    _, unbroken = Cluster(root / "unbroken", kind).train(nodes, 6)
    cluster = Cluster(root / "first", kind, **options)
    cluster.train(nodes, 2)
    earlier = cluster.copy("earlier")
    cluster.train(nodes, 4, seed=1)
    behind = cluster.copy("behind", without=["mirror"])
    with together() as is_first:
        if is_first:
            shutil.copytree(earlier.mirror, behind.mirror)
    return behind, unbroken
