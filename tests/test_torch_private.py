"""The private names of torch's that ckptkit relies on are all still there, and in one module."""

import importlib
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Shard, distribute_tensor, placement_types

from ckptkit import torch_private
from tests.ranks import on_ranks
from tests.support import ROOT


def test_tensors_modules_and_optimizers():
    tensor, layer = torch.zeros(4), nn.BatchNorm1d(2)
    assert (
        torch_private.storage_id(tensor[1:]) == torch_private.storage_id(tensor) != torch_private.storage_id(tensor + 1)
    )
    assert torch_private.version_of(tensor) + 1 == torch_private.version_of(tensor.add_(1))
    assert torch_private.is_view(tensor[1:]) and not torch_private.is_view(tensor)
    assert [each.numel() for each in torch_private.sparse_parts(tensor.to_sparse())] == [4, 4]
    assert list(torch_private.child_modules(nn.Sequential(layer))) == ["0"]
    assert "weight" in torch_private.own_parameters(layer) and "running_mean" in torch_private.own_buffers(layer)
    layer.register_buffer("cache", tensor, persistent=False)
    assert torch_private.non_persistent_buffers(layer) == {"cache"}
    layer.register_load_state_dict_pre_hook(print)
    assert list(torch_private.module_loaders(layer))[1:] == [print] and not list(
        torch_private.module_loaders(nn.ReLU())
    )
    optimizer = torch.optim.SGD(layer.parameters())
    assert torch_private.has_step_hooks(optimizer) and not torch_private.has_load_pre_hooks(optimizer)
    optimizer.register_load_state_dict_pre_hook(print)
    assert torch_private.has_load_pre_hooks(optimizer)


def test_wrappers_and_kinds_of_shards():
    for module, name, child in (torch_private.COMPILED_MODULE, torch_private.CHECKPOINTED_MODULE):
        library = importlib.import_module(module)
        wrapper = getattr(library, "checkpoint_wrapper", lambda model: torch.compile(model, backend="eager"))(nn.ReLU())
        assert isinstance(wrapper, getattr(library, name)) and list(dict(wrapper.named_children())) == [child]
    assert hasattr(importlib.import_module(torch_private.SHARDED_TENSOR[0]), torch_private.SHARDED_TENSOR[1])
    assert hasattr(placement_types, torch_private.STRIDED_SHARD)


@pytest.mark.skipif(torch.cuda.is_initialized(), reason="seeds wait only until CUDA's first use")
def test_a_deferred_action_takes_the_place_of_a_waiting_seed():
    torch.manual_seed(0)
    torch_private.defer_as_seed(torch.cuda, print)
    assert [call[0] for call in torch.cuda._lazy_seed_tracker.get_calls() if call][-1] is print
    torch.manual_seed(0)


def distributed_names(rank):
    dtensor = distribute_tensor(torch.zeros(2), init_device_mesh("cpu", (1,)), [Shard(0)])
    torch_private.local_tensor(dtensor).add_(1)
    assert dtensor.full_tensor().tolist() == [1, 1]
    torch_private.set_local_tensor(dtensor, torch.zeros(2))
    assert dtensor.full_tensor().tolist() == [0, 0]
    assert isinstance(torch_private.store_of(dist.group.WORLD), dist.Store)
    assert not torch_private.overlaps_with_ddp(ZeroRedundancyOptimizer(nn.Linear(1, 1).parameters(), torch.optim.SGD))
    fsdp1 = FullyShardedDataParallel(nn.Linear(2, 2), device_id=torch.device("cpu"))
    assert all(map(torch_private.is_flat_parameter, fsdp1.parameters()))


def test_distributed_names():
    on_ranks(1, distributed_names)


def test_no_other_module_uses_them():
    private = re.compile(r"\._(cdata|modules|parameters|buffers|local_tensor|version|base|indices|values|load_\w+)\b")
    users = {
        path.name
        for path in (ROOT / "ckptkit").rglob("*.py")
        if private.search(path.read_text().replace("ckptkit._version", "").replace("self._", ""))
    }
    assert users == {"torch_private.py"}
