"""Ranks that hold different layers or experts."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ckptkit
from ckptkit import CheckpointManager, StateMismatchError, UnsupportedStateError
from tests.nodes import Cluster, expecting, files_in, listed_files, watching
from tests.ranks import on_ranks
from tests.support import assert_same

RESIZED = "ignore:.*rank 0's random numbers go on:ckptkit.CheckpointWarning"


class Layers(nn.ModuleDict):
    def forward(self, batch):
        for layer in self.values():
            batch = layer(batch).tanh()
        return batch


def stage(numbers, seed=0):
    """Each layer has its values from its own number. The last gets no gradient, like an expert without tokens."""
    layers = Layers({f"layer{n}": torch.manual_seed(seed + n) and nn.Linear(4, 4) for n in numbers})
    groups = [{"params": [layer.weight for layer in layers.values()], "weight_decay": 0.5}]
    groups.append({"params": [layer.bias for layer in layers.values()]})
    for layer in [layers["layer3"]] if 3 in numbers else ():
        layer.bias.requires_grad_(False)
    return {"model": layers, "optimizer": torch.optim.AdamW(groups)}


def by_name(state):
    parameters = state["model"].named_parameters()
    return {name: [each.detach().clone(), state["optimizer"].state.get(each, {})] for name, each in parameters}


def pipeline(rank, run, split, seed, total):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    state, example = stage(split[rank], seed), torch.ones(2, 4, requires_grad=rank > 0)
    shapes = {"input_args": example, "output_args": torch.ones(2, 4, requires_grad=True)}
    schedule = ScheduleGPipe(PipelineStage(state["model"], rank, 2, torch.device("cpu"), **shapes), 2, nn.MSELoss())
    for step in CheckpointManager(run).steps(state, total, every=1):
        state["optimizer"].zero_grad()
        schedule.step(target=torch.zeros(4, 4)) if rank else schedule.step(torch.full((4, 4), float(step)))
        state["optimizer"].step()
    return by_name(state)


def straight_and_split_again(rank, run):
    whole = pipeline(rank, run / "whole", [[0, 1], [2, 3]], 0, 4)
    pipeline(rank, run / "resumed", [[0, 1], [2, 3]], 0, 2)
    resumed = pipeline(rank, run / "resumed", [[0], [1, 2, 3]], 50, 4)
    with pytest.raises(StateMismatchError, match=r"unexpected: model\.layer1\.weight; model\.layer1\.bias; optimizer"):
        CheckpointManager(run / "whole").restore(stage([[0], [2, 3]][rank]))
    return whole, resumed


@pytest.mark.filterwarnings(RESIZED)
def test_a_pipeline_resumes_on_another_split_and_in_one_process(run):
    whole, resumed = (
        {**first, **second} for first, second in zip(*on_ranks(2, straight_and_split_again, run), strict=True)
    )
    assert_same(resumed, whole)
    CheckpointManager(run / "whole").restore(state := stage(range(4), 9))
    assert_same(by_name(state), whole)
    assert state["optimizer"].param_groups[0]["weight_decay"] == 0.5
    assert_same(dict(ckptkit.load_weights(run / "whole")), {name: each[0] for name, each in whole.items()})


def whole_onto_stages(rank, run):
    with pytest.warns(ckptkit.CheckpointWarning, match="saved on 1 ranks"):
        CheckpointManager(run).restore(state := stage([[0, 1, 2], [3]][rank], 9))
    manager = CheckpointManager(run.with_name("entries"))
    manager.save(1, {f"stage{rank}": stage([rank])["model"]})
    manager.restore({f"stage{1 - rank}": (other := stage([1 - rank], 9)["model"])})
    assert_same(other.state_dict(), stage([1 - rank])["model"].state_dict())
    return by_name(state)


def test_one_process_restores_onto_stages_and_an_entry_may_move_to_another_rank(manager, run):
    manager.save(1, saved := stage(range(4)))
    first, second = on_ranks(2, whole_onto_stages, run)
    assert_same(first | second, by_name(saved))


def differing(rank, run):
    torch.manual_seed(0)
    model, manager = nn.Sequential(nn.Embedding(50_000, 8), nn.BatchNorm1d(2)), CheckpointManager(run)
    model[0].weight.data[777, 3] += rank
    with pytest.raises(UnsupportedStateError, match=r"0\.weight should be the same on every rank"):
        manager.save(1, {"model": model})
    dist.broadcast(model[0].weight.data, 0)
    model[1].running_mean.fill_(rank + 1)
    manager.save(1, {"model": model})
    model[1].running_mean.zero_()
    manager.restore({"model": model})
    return model[1].running_mean.tolist()


def test_a_first_save_compares_in_full_and_buffers_make_no_entry_per_rank(run):
    assert on_ranks(2, differing, run) == [[1, 1], [2, 2]]
    assert ckptkit.load_weights(run)["1.running_mean"].tolist() == [1, 1]


def wide_stage(number, seed, *, is_trained):
    """It is too large to pass through the Store."""
    layers = Layers({f"layer{number}": torch.manual_seed(seed) and nn.Linear(1100, 1100)})
    state = {"model": layers, "optimizer": torch.optim.AdamW(layers.parameters())}
    if is_trained:
        layers(torch.ones(1100)).sum().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
    return state


def copies_of_a_stage(folder):
    sizes = (file["size"] for name, file in listed_files(folder).items() if name in files_in(folder))
    return round(sum(sizes) / (3 * 4 * 1100**2), 1)


def stages_with_replicas(rank, root):
    state = wide_stage(rank // 2, 1 + rank // 2, is_trained=True)
    assert copies_of_a_stage(CheckpointManager(root / "shared").save(1, state).path) == 2
    CheckpointManager(root / "shared").restore(restored := wide_stage(1 - rank % 2, 9, is_trained=False))
    assert_same(by_name(restored), by_name(wide_stage(1 - rank % 2, 2 - rank % 2, is_trained=True)))

    experts = wide_stage(rank // 2, max(rank, 1), is_trained=True)  # ranks 2 and 3 only have the names in common
    assert copies_of_a_stage(CheckpointManager(root / "experts").save(1, experts).path) > 2
    CheckpointManager(root / "experts").restore(restored := wide_stage(rank // 2, 9, is_trained=False))
    assert_same(by_name(restored), by_name(experts))

    for nodes, stages_on_a_disk in (("aabb", 1), ("abab", 2)):
        cluster, opened = Cluster(root / nodes, "pipeline"), []
        with cluster.manager(nodes) as manager:
            assert copies_of_a_stage(manager.save(1, state).path) == stages_on_a_disk
        dist.barrier()
        assert copies_of_a_stage(cluster.mirror / "step-00000001") == 2
        for order in (nodes, nodes[::-1]):
            with watching("open", opened.append), cluster.manager(order) as manager, expecting():
                manager.restore(restored := wide_stage(rank // 2, 9, is_trained=False))
            assert_same(by_name(restored), by_name(state))
            read = [
                path for path in map(Path, opened) if cluster.mirror in path.parents and path.suffix == ".safetensors"
            ]
            assert bool(read) == (order == "bbaa")
    return by_name(state)


@pytest.mark.slow
@pytest.mark.filterwarnings(RESIZED)
def test_a_stage_is_written_once_for_each_disk_that_needs_it(tmp_path):
    first, _, second, _ = on_ranks(4, stages_with_replicas, tmp_path)
    for run in ("shared", "aabb/mirror", "abab/b"):
        assert_same(
            dict(ckptkit.load_weights(tmp_path / run)), {name: each[0] for name, each in (first | second).items()}
        )
