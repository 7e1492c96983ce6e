"""A restore matches before it reads, fills live tensors where they lie, and needs no second copy."""

import gc
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import ckptkit
from ckptkit import CheckpointError, CheckpointWarning, NoCheckpointError, StateMismatchError
from ckptkit.engine.restoring.protocol import Prepared
from ckptkit.engine.tensors import host
from ckptkit.run.checked import CheckedFile
from tests.support import assert_same, damage, flip_bit, make_state, plain, run_python, train


@pytest.fixture
def blocks(monkeypatch):
    """How often each block has been read."""
    counts, read_block = Counter(), CheckedFile.read_block

    def counting(self, index, *arguments, **options):
        counts[self.name, index] += 1
        return read_block(self, index, *arguments, **options)

    monkeypatch.setattr(CheckedFile, "read_block", counting)
    return counts


def large(seed, width=2048):
    """Its weights take three blocks, and its moments five."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(2100, width))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(2100)).sum().backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


def test_a_wrong_model_is_refused_from_the_headers(manager, blocks):
    manager.save(1, large(0))
    with pytest.raises(StateMismatchError, match="misshapen"):
        manager.restore(large(1, width=7))
    assert {index for _, index in blocks} == {0}


class OwnLoader(torch.optim.Adam):
    def load_state_dict(self, state):
        super().load_state_dict(state)


@pytest.mark.parametrize("kind", [torch.optim.Adam, OwnLoader])
def test_a_roll_back_keeps_every_address(manager, kind):
    model = nn.Sequential(nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4)).to(memory_format=torch.channels_last)
    groups = [{"params": layer.parameters()} for layer in model]
    optimizer = kind(groups, lr=torch.tensor(0.5), foreach=False)
    state = {"model": model, "optimizer": optimizer, "sum": torch.zeros(3), "array": np.zeros((2, 3))}

    def step():
        model(torch.randn(2, 3, 4, 4)).square().sum().backward()
        optimizer.step()
        optimizer.param_groups[0]["lr"].mul_(0.5), state["sum"].add_(1), np.add(state["array"], 1, out=state["array"])

    def addresses():
        moments = (tensor for each in optimizer.state.values() for tensor in each.values())
        rates = (group["lr"] for group in optimizer.param_groups)
        return [each.data_ptr() for each in (*model.state_dict().values(), *moments, *rates, state["sum"])]

    step()
    manager.save(1, state)
    expected, before, array = plain(state), addresses(), state["array"]
    step()
    manager.restore(state)
    assert addresses() == before and state["array"] is array
    assert_same(plain(state), expected)


def test_a_graph_that_used_the_old_weights_notices(manager):
    state = {"model": nn.Linear(2, 2)}
    manager.save(1, state)
    loss = state["model"](torch.ones(2, requires_grad=True)).sum()
    manager.restore(state)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def doubling(module, state, prefix, *others):
    assert state[f"{prefix}weight"].data_ptr() != module.weight.data_ptr()
    module.weight.data.zero_()
    state[f"{prefix}weight"] = state[f"{prefix}weight"] * 2


class DoublingLayer(nn.Linear):
    def _load_from_state_dict(self, state, prefix, *others):
        doubling(self, state, prefix)
        super()._load_from_state_dict(state, prefix, *others)


class DoublingModel(nn.Sequential):
    def load_state_dict(self, state):
        doubling(self[0], state, "0.")
        super().load_state_dict(state)


@pytest.mark.parametrize("how", ["hook", "hook above", "layer", "model"])
def test_own_loaders_and_hooks_run_and_get_no_alias_of_their_target(manager, how):
    source, after = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), []
    first = DoublingLayer(2, 2) if how == "layer" else nn.Linear(2, 2)
    target = (DoublingModel if how == "model" else nn.Sequential)(first, nn.Linear(2, 2))
    if how == "hook":
        first.register_load_state_dict_pre_hook(doubling)
    if how == "hook above":
        target.register_load_state_dict_pre_hook(lambda module, state, *others: doubling(first, state, "0."))
    target[1].register_load_state_dict_post_hook(lambda module, keys: after.append((module.weight.clone(), *keys)))
    manager.save(1, {"model": source})
    manager.restore({"model": target})
    assert torch.equal(first.weight, 2 * source[0].weight)
    assert torch.equal(after[0][0], source[1].weight) and after[0][1:] == ([], [])


def test_an_optimizers_hook_gets_no_alias_either(manager):
    state = make_state(steps=1)
    manager.save(1, state)
    expected, moment = plain(state), state["optimizer"].state[state["model"][0].weight]["exp_avg"]
    train(state, 1)
    state["optimizer"].register_load_state_dict_pre_hook(lambda optimizer, saved: moment.zero_() is None or None)
    manager.restore(state)
    assert_same(plain(state), expected)


def test_a_state_dict_that_hands_out_copies_is_still_restored(manager):
    source, target = nn.Linear(2, 2), nn.Linear(2, 2)
    target.register_state_dict_post_hook(lambda module, state, *others: state.update(weight=state["weight"].clone()))
    manager.save(1, {"model": source})
    manager.restore({"model": target})
    assert torch.equal(target.weight, source.weight)


def test_damage_between_the_passes_blocks_saves_until_a_restore_succeeds(manager, monkeypatch):
    state, apply = large(0), Prepared.apply
    manager.save(1, state)
    newest = manager.save(2, state)
    with monkeypatch.context() as patch, pytest.raises(CheckpointError, match="only partly restored"):
        patch.setattr(Prepared, "apply", lambda self: (damage(newest), apply(self)))
        manager.restore(state)
    with pytest.raises(CheckpointError, match="restore again"):
        manager.save(3, state)
    with pytest.warns(CheckpointWarning, match="using step 1"):
        manager.restore(state)
    manager.save(3, state)


def test_a_checkpoint_that_is_pruned_between_the_passes_is_read_through_its_open_files(manager, monkeypatch):
    source, target, apply = large(0), large(1), Prepared.apply
    files = list(Path(manager.save(1, source).path).iterdir())
    monkeypatch.setattr(Prepared, "apply", lambda self: ([file.unlink() for file in files], apply(self)))
    manager.restore(target)
    assert_same(plain(target), plain(source))


def test_damage_in_the_last_block_leaves_every_live_tensor_alone(manager):
    flip_bit(Path(manager.save(1, large(0)).path, "state.safetensors"))
    target = large(1)
    with pytest.raises(ckptkit.CorruptCheckpointError):
        manager.restore(target)
    assert_same(plain(target), plain(large(1)))


@pytest.mark.parametrize(("free_memory", "reads"), [(1 << 40, 1), (0, 2)])
def test_a_stores_blocks_are_fetched_once_where_memory_has_room(make_place, blocks, monkeypatch, free_memory, reads):
    manager, source, target = make_place("memory").manager(), large(0), large(1)
    manager.save(1, source)
    monkeypatch.setattr(host, "free_memory", lambda: free_memory)
    manager.restore(target)
    assert {count for (_, index), count in blocks.items() if index} == {reads}
    assert_same(plain(target), plain(source))


def test_restored_and_loaded_tensors_can_be_resized(manager):
    checkpoint, target = manager.save(1, large(0)), large(1)
    target["optimizer"].state.clear()
    manager.restore(target)
    moment = target["optimizer"].state[target["model"][0].weight]["exp_avg"]
    for tensor in (moment, manager.load()["model"]["0.weight"], ckptkit.load_weights(checkpoint)["0.weight"]):
        assert tensor.resize_(2 * tensor.numel()).untyped_storage().resizable()


def test_load_reads_only_the_entries_that_it_is_asked_for(manager, blocks):
    state = large(0) | {"config": {"width": 3}}
    manager.save(1, state)
    assert manager.load(entries=["config"]) == {"config": {"width": 3}}
    assert {index for _, index in blocks} == {0}
    blocks.clear()
    assert_same(manager.load(entries=["model"]), {"model": plain(state)["model"]})
    assert {name for name, _ in blocks} == {"model.safetensors"}
    with pytest.raises(NoCheckpointError, match=r"no entry 'conf'.*'model', 'optimizer', 'config'"):
        manager.load(entries=["conf"])


@pytest.mark.slow
def test_a_state_that_saves_under_a_memory_cap_restores_under_it(run):
    code = """
        import resource, sys, numpy, torch, ckptkit
        state = {"model": torch.nn.Embedding(40_000, 1000), "replay": numpy.ones(20_000_000)}
        state["turned"] = torch.ones(8000, 5000).T
        manager = ckptkit.CheckpointManager(sys.argv[1])
        manager.save(1, state)
        state["model"].half(), state["replay"].fill(0), state["turned"].zero_()
        used = int(open("/proc/self/statm").read().split()[0]) * 4096
        resource.setrlimit(resource.RLIMIT_AS, (used + (120 << 20), -1))
        manager.restore(state)
        print(state["replay"].min(), state["turned"][-1, -1].item())
    """
    assert run_python(code, run) == "1.0 1.0\n"


@pytest.mark.parametrize("was_enabled", [True, False])
def test_the_garbage_collector_pauses_for_a_restore_and_is_left_as_it_was(manager, was_enabled):
    model, seen = nn.Linear(1, 1), []
    model.register_load_state_dict_post_hook(lambda *unused: seen.append(gc.isenabled()))
    (gc.enable if was_enabled else gc.disable)()
    try:
        manager.save_async(1, {"model": model})
        manager.restore({"model": model})
        with pytest.raises(StateMismatchError):
            manager.restore({"model": nn.Linear(2, 2)})
        assert (seen, gc.isenabled()) == ([False], was_enabled)
    finally:
        gc.enable()
