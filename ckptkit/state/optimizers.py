"""Saving an optimizer, with the name, shape and dtype of each parameter beside torch's own state dict."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from ckptkit.run.formats.tree import Node
from ckptkit.state import parallelism
from ckptkit.state.encode import Encoder
from ckptkit.state.parameter_names import ParameterNames
from ckptkit.state.table import Spread
from ckptkit.state.walk import Path


def is_optimizer_state(value: Any) -> bool:
    """Whether it has the form of `Optimizer.state_dict()`."""
    if not isinstance(value, dict) or not isinstance(value.get("state"), Mapping):
        return False
    groups = value.get("param_groups")
    return isinstance(groups, list) and all(
        isinstance(group, dict) and isinstance(group.get("params"), list) for group in groups
    )


def encode_optimizer(
    encoder: Encoder, optimizer: Optimizer, state: dict[str, Any], path: Path, names: ParameterNames
) -> tuple[Node, dict[str, Any]]:
    """The state's node, and what a restore needs to know of the optimizer."""
    about: dict[str, Any] = {"kind": "optimizer", "algorithm": algorithm_of(optimizer)}
    labels, groups = {}, [dict(group) for group in state["param_groups"]]
    if [len(group["params"]) for group in groups] == [len(group["params"]) for group in optimizer.param_groups]:
        about["parameters"], about["frozen"] = [], []
        for group, live in zip(groups, optimizer.param_groups, strict=True):
            for index, parameter in zip(group["params"], live["params"], strict=True):
                name = next(iter(names.of(parameter)), None)
                labels[index] = name or index
                about["parameters"].append([name, shape_of(parameter), str(parameter.dtype)])
                about["frozen"] += [name] * (name is not None and not parameter.requires_grad)
            if "param_names" in group:
                group["param_names"] = list(map(names.unwrap, live["params"], group["param_names"]))

    table, outer = encoder.table, encoder.table.spread

    def encode_state(index: Any, item: Any) -> Node:
        return encoder.encode(item, (*path, labels.get(index, index)))

    def encode_group(group: dict[str, Any], where: Path) -> Node:
        def encode_setting(key: str, value: Any) -> Node:
            # The indices are never packed, since trees are merged by them.
            is_indices = key == "params" and all(type(each) is int for each in value)
            return list(value) if is_indices else encoder.encode(value, (*where, key))

        return encoder.mapping(group, where, encode_setting)

    def encode_part(key: str, part: Any) -> Node:
        table.scan_for_nan = key != "param_groups"
        table.treat_as(Spread.REPLICATED if table.scan_for_nan else Spread.UNKNOWN, outer)
        if key == "param_groups":  # a list, but the live optimizer has its counterpart
            return [encode_group(group, (*path, key, number)) for number, group in enumerate(part)]
        if key != "state":
            return encoder.encode(part, (*path, key))
        return encoder.without_counterpart(lambda: encoder.mapping(part, path, encode_state))

    return encoder.mapping({**state, "param_groups": groups}, path, encode_part), about


def algorithm_of(optimizer: Optimizer) -> str | None:
    """The name of the torch optimizer that this one is or extends."""
    bases = (kind for kind in type(parallelism.local_optimizer(optimizer)).__mro__ if kind is not Optimizer)
    return next((kind.__name__ for kind in bases if kind.__module__.startswith("torch.optim")), None)


def shape_of(parameter: Tensor) -> list[int] | None:
    return None if is_lazy(parameter) else list(parameter.shape)
