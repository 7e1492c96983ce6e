"""The private names of torch's that ckptkit relies on are all still there, and in one module."""

import ast
import functools
import importlib
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Shard, distribute_tensor, placement_types

from ckptkit.state import torch_private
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
    assert hasattr(layer.state_dict(), torch_private.METADATA) and not torch_private.has_load_post_hooks(layer)
    assert torch_private.EXTRA_STATE == nn.modules.module._EXTRA_STATE_KEY_SUFFIX
    layer.register_load_state_dict_post_hook(print)
    assert torch_private.has_load_post_hooks(layer)
    layer.register_load_state_dict_pre_hook(print)
    assert list(torch_private.module_loaders(layer))[1:] == [print] and not list(
        torch_private.module_loaders(nn.ReLU())
    )
    optimizer = torch.optim.SGD(layer.parameters())
    assert torch_private.has_step_hooks(optimizer) and not torch_private.has_load_pre_hooks(optimizer)
    optimizer.register_load_state_dict_pre_hook(print)
    assert torch_private.has_load_pre_hooks(optimizer)
    assert len(torch_private.loader_workers(iter(torch.utils.data.DataLoader([1], num_workers=1)))) == 1


def test_wrappers_and_kinds_of_shards():
    for module, name, child in (torch_private.COMPILED_MODULE, torch_private.CHECKPOINTED_MODULE):
        library = importlib.import_module(module)
        wrapper = getattr(library, "checkpoint_wrapper", lambda model: torch.compile(model, backend="eager"))(nn.ReLU())
        assert isinstance(wrapper, getattr(library, name)) and list(dict(wrapper.named_children())) == [child]
    assert hasattr(importlib.import_module(torch_private.SHARDED_TENSOR[0]), torch_private.SHARDED_TENSOR[1])
    assert vars(importlib.import_module(torch_private.DTENSOR_RANDOM))["_rng_tracker"] is None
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
    assert torch_private.local_tensor(torch_private.dtensor_around(part := torch.zeros(2), dtensor)) is part
    assert isinstance(torch_private.store_of(dist.group.WORLD), dist.Store)
    assert not torch_private.overlaps_with_ddp(ZeroRedundancyOptimizer(nn.Linear(1, 1).parameters(), torch.optim.SGD))
    fsdp1 = FullyShardedDataParallel(nn.Linear(2, 2), device_id=torch.device("cpu"))
    assert all(map(torch_private.is_flat_parameter, fsdp1.parameters()))


def test_distributed_names():
    on_ranks(1, distributed_names)


@functools.cache
def names_in_torch():
    layer = nn.Linear(1, 1)
    loader = torch.utils.data.DataLoader([1])
    things = [torch, torch._C, torch.cuda, dist, dist.distributed_c10d, layer, layer.weight, layer.state_dict(), loader]
    things += [iter(loader), torch.optim.SGD(layer.parameters()), layer.weight.untyped_storage(), DTensor]
    things += [nn.parallel.DistributedDataParallel, ZeroRedundancyOptimizer, FullyShardedDataParallel]
    return {name for each in things for name in dir(each)} | {"_workers", "_orig_mod", "_rng_tracker"}


def private_uses(source):
    """The private names of torch's in a module's source: in attributes, in `getattr` and its like, and in imports."""
    known = names_in_torch()
    found = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            owner = ast.unparse(node.value)
            if owner.startswith("Decoder("):  # ckptkit's own, with a method that has the name of a module of torch's
                continue
            if owner.split(".")[0] in ("torch", "dist", "nn") or (
                node.attr in known and owner not in ("self", "super()")
            ):
                found.add(node.attr)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            found.update(known & {each.value for each in node.args[1:2] if isinstance(each, ast.Constant)})
        elif isinstance(node, ast.Import | ast.ImportFrom):
            paths = (f"{getattr(node, 'module', None) or ''}.{each.name}".strip(".") for each in node.names)
            found.update(part for path in paths if path.startswith("torch.") for part in path.split("."))
    return {name for name in found if re.match("_[a-zA-Z]", name)}


@pytest.mark.parametrize(
    "line",
    [
        "Tensor._make_wrapper_subclass(cls, size)",
        "torch._C._disabled_torch_function_impl",
        "getattr(module, '_modules')",
        "from torch.utils._pytree import tree_map",
        "state._metadata = None",
    ],
)
def test_the_search_finds_a_private_name(line):
    assert private_uses(line)


def test_no_other_module_uses_them():
    sources = {path.relative_to(ROOT).as_posix(): path.read_text() for path in (ROOT / "ckptkit").rglob("*.py")}
    # In the trees of other tools' files, `_metadata` is a name of the stored format.
    excused = {name: set() if "/state/" in name else {torch_private.METADATA} for name in sources}
    # That module also runs in child processes that never import torch, so it cannot import torch_private.
    excused["ckptkit/job/workers.py"] = {"_set_worker_signal_handlers"}
    # Lightning and Accelerate have attributes of the same names as torch's.
    excused["ckptkit/integrations/lightning/private.py"] = {"_timeout"}
    excused["ckptkit/integrations/trainer/private.py"] = {"_drop_last"}
    uses = {name: private_uses(source) - excused[name] for name, source in sources.items()}
    assert uses.pop("ckptkit/state/torch_private.py") and {name: found for name, found in uses.items() if found} == {}
