"""DDP's buckets. On three or more ranks their layout decides the order of each sum, and so its rounding.

DDP lays them out by the order in which gradients arrive in its first backward pass. A save records that order. A
restore replays it with zeros, so that the first step of a new process already has the buckets of the old one.
"""

import gc
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from ckptkit.state import gradients, torch_private
from ckptkit.state.modules import modules_in
from ckptkit.state.parallelism import rank_and_size
from ckptkit.state.plan import Plan, Stage
from ckptkit.state.walk import leaves

_FEWEST_RANKS = 3

_wrappers: "weakref.WeakSet[Any]" = weakref.WeakSet()
_awaiting_wrapper: "weakref.WeakKeyDictionary[nn.Module, tuple[Any, Collection[int], int]]" = (
    weakref.WeakKeyDictionary()
)
"""For a restored module: its record, the ranks that restored it, and how many steps all optimizers had made."""
_observed: "weakref.WeakKeyDictionary[Any, list[int]]" = weakref.WeakKeyDictionary()
"""The order of a static graph's first pass, which DDP itself does not log. See `_replay_after_first_pass`."""


def to_record(state: Mapping[str, Any]) -> dict[str, Any]:
    """What each DDP around the state's modules has learnt, by the name of its first module with parameters."""
    if rank_and_size()[1] == 1:
        return {}
    modules = list(modules_in(leaves(state, tensors=False)))
    return {
        name: {
            "ranks": ddp.process_group.size(),
            "parameters": len(torch_private.reduced_parameters(ddp)),
            "static_graph": bool(ddp.static_graph),
            "syncs_buffers": bool(ddp.require_forward_param_sync),
            "order": []
            if _keeps_first_buckets(ddp)
            else torch_private.gradient_order(ddp) or [*_observed.get(ddp, ())],
            "views": [
                index
                for index, (parameter, _) in enumerate(torch_private.reduced_parameters(ddp))
                if ddp.gradient_as_bucket_view and parameter.grad is not None and torch_private.is_view(parameter.grad)
            ],
            "knows_graph": bool(ddp.static_graph) and (ddp in _observed or not torch_private.awaits_static_graph(ddp)),
        }
        for name, ddp in _wrappers_of(modules).items()
    }


def plan_restore(plan: Plan, state: Mapping[str, Any], records: Mapping[str, Any], ranks: Collection[int]) -> None:
    """Plan the replay. `ranks` are those that restore together, which must include all of a DDP's."""
    if not records or len(ranks) == 1:
        return
    found = list(modules_in(leaves(state, tensors=False)))
    modules, wrappers = dict(found), _wrappers_of(found)
    for name in filter(modules.__contains__, records):
        record = {**records[name], "order": list(map(int, records[name]["order"]))}
        record["views"] = set(map(int, record.get("views", ())))
        plan.add(Stage.OTHERS, (), partial(_await_wrapper, modules[name], record, ranks))
        if (ddp := wrappers.get(name)) is not None:
            plan.add(Stage.BUCKETS, (), partial(_replay, ddp, record, ranks))
            plan.add(Stage.OTHERS, (), partial(_go_on_accumulating, ddp, record, ranks, plan.given_gradients))


def _await_wrapper(module: nn.Module, record: Mapping[str, Any], ranks: Collection[int]) -> None:
    """Keep a record for a DDP that is made before the module trains again, as one is after layers were unfrozen."""
    _awaiting_wrapper[module] = record, ranks, gradients.steps_seen()


def _wrappers_of(modules: list[tuple[str, nn.Module]]) -> dict[str, Any]:
    """The DDPs in or around these modules. A state may hold the bare model, which does not know its wrapper."""
    _watch_for_wrappers()
    _wrappers.update(each for _, each in modules if isinstance(each, DistributedDataParallel))
    names = {id(module): name for name, module in modules}
    found: dict[str, list[Any]] = {}
    for ddp in filter(torch_private.has_own_reducer, list(_wrappers)):
        owners = (each for each in ddp.modules() if id(each) in names and torch_private.own_parameters(each))
        if (first := next(owners, None)) is not None:
            found.setdefault(names[id(first)], []).append(ddp)
    # Of a wrapper that was replaced and is not yet collected, and the new one, the one in the state counts.
    chosen = {name: [each for each in all_of if id(each) in names] or all_of for name, all_of in found.items()}
    return {name: each[0] for name, each in chosen.items() if len(each) == 1}


@cache
def _watch_for_wrappers() -> None:
    """Find the DDPs that exist, with one look at the heap, and have later ones make themselves known."""
    kinds: list[type] = [DistributedDataParallel]
    for kind in kinds:
        kinds += kind.__subclasses__()
    _wrappers.update(each for each in gc.get_referrers(*kinds) if type(each) in kinds)
    register_module_module_registration_hook(_note_wrapper)


def _note_wrapper(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if not isinstance(parent, DistributedDataParallel) or child is None or name != "module":
        return
    _wrappers.add(parent)
    if (restored := next((each for each in child.modules() if each in _awaiting_wrapper), None)) is None:
        return
    record, ranks, steps_seen = _awaiting_wrapper.pop(restored)
    if steps_seen != gradients.steps_seen():
        return

    def before_first_pass(ddp: Any, inputs: Any) -> None:
        if torch.is_grad_enabled():  # all ranks train, but one may evaluate alone
            handle.remove()
            _replay(ddp, record, ranks)
            _go_on_accumulating(ddp, record, ranks, [each for each in ddp.parameters() if each.grad is not None])

    handle = parent.register_forward_pre_hook(torch.compiler.disable(before_first_pass))


def _keeps_first_buckets(ddp: Any) -> bool:
    return bool(ddp.find_unused_parameters and not ddp.static_graph)


def _has_same_ranks(ddp: Any, record: Mapping[str, Any], ranks: Collection[int]) -> bool:
    """Whether a DDP has as many ranks as the recorded one, and all of them have restored the record."""
    members = dist.get_process_group_ranks(ddp.process_group)
    return len(members) == record.get("ranks") and set(members) <= set(ranks)


def _replay(ddp: Any, record: Mapping[str, Any], ranks: Collection[int]) -> None:
    """Give a DDP that has not yet trained the recorded buckets, if it is built as the recorded one was."""
    if not torch_private.has_own_reducer(ddp) or not _has_same_ranks(ddp, record, ranks):
        return
    parameters, views = torch_private.reduced_parameters(ddp), record["views"] if ddp.gradient_as_bucket_view else ()
    everything = list(range(len(parameters)))
    order = everything if _keeps_first_buckets(ddp) else record["order"]
    is_whole = bool(order) and set(order) <= set(everything) if ddp.static_graph else sorted(order) == everything
    is_built_alike = (record.get("parameters"), record.get("static_graph")) == (len(parameters), ddp.static_graph)
    if record["ranks"] < _FEWEST_RANKS or not is_built_alike:
        return
    if not is_whole:
        if record.get("knows_graph") and torch_private.awaits_static_graph(ddp) and ddp not in _observed:
            _replay_after_first_pass(ddp, record, ranks)
        return

    def run_pass() -> None:
        with torch_private.reducing(ddp, [parameter.view_as(parameter) for parameter in tensors]):
            for index in order:
                _send_zeros(*parameters[index])

    tensors = [parameter for parameter, _ in parameters]
    with _gradients_set_aside(tensors, ddp, views):
        for _ in range(0 if _keeps_first_buckets(ddp) else 1 + torch_private.awaits_static_graph(ddp)):
            if torch_private.settle_buckets(ddp):
                break
            run_pass()
        torch_private.settle_buckets(ddp)
        if views:
            run_pass()


def _replay_after_first_pass(ddp: Any, record: Mapping[str, Any], ranks: Collection[int]) -> None:
    """Keep a static graph in step that was saved after its first pass, when DDP had not yet noted an order.

    It keeps its first buckets for two passes. The saved run had one of them left, so the second is replayed.
    """
    order = _observed[ddp] = []

    def before_pass(ddp: Any, inputs: Any) -> None:
        if torch.is_grad_enabled() and not torch_private.awaits_static_graph(ddp):
            for handle in handles:
                handle.remove()
            _replay(ddp, {**record, "order": order}, ranks)

    handles = [ddp.register_forward_pre_hook(torch.compiler.disable(before_pass))]
    for index, (parameter, _) in enumerate(torch_private.reduced_parameters(ddp)):
        handles.append(parameter.register_post_accumulate_grad_hook(lambda _, index=index: order.append(index)))


def _go_on_accumulating(
    ddp: Any, record: Mapping[str, Any], ranks: Collection[int], with_gradients: Sequence[Tensor]
) -> None:
    """Bring DDP to where it stood between two passes under `no_sync`."""
    if _has_same_ranks(ddp, record, ranks):
        ddp.require_forward_param_sync = bool(record.get("syncs_buffers", True))
    # It would not average the gradient of a parameter that it has not seen in use since its last sync.
    if with_gradients and torch_private.has_own_reducer(ddp) and _keeps_first_buckets(ddp):
        wanted = set(map(id, with_gradients))
        used = [each for each in torch_private.reduced_parameters(ddp) if id(each[0]) in wanted]
        with _gradients_set_aside([parameter for parameter, _ in used], ddp, reduces=False):
            for each in used:
                _send_zeros(*each)


@contextmanager
def _gradients_set_aside(
    parameters: list[Tensor], ddp: Any, views: Collection[int] = (), *, reduces: bool = True
) -> Iterator[None]:
    """Backward passes inside this `with` leave the parameters' gradients alone, and run none of the user's hooks.

    views: the positions of those that are to stay in DDP's buckets, where it averages them with another rounding.
    """
    kept = [each.grad for each in parameters]
    if reduces and ddp.gradient_as_bucket_view:  # they lie in the buckets, which such a pass overwrites
        kept = [None if each is None else each.clone() for each in kept]
    try:
        for parameter in parameters:
            parameter.grad = None
        with torch.enable_grad(), torch_private.gradient_hooks_muted(parameters):
            yield
    finally:
        for index, (parameter, gradient) in enumerate(zip(parameters, kept, strict=True)):
            if index not in views or parameter.grad is None:
                parameter.grad = gradient
            elif gradient is not None:
                parameter.grad.copy_(gradient)


def _send_zeros(parameter: Tensor, is_sparse: bool) -> None:
    first_row = torch.zeros(1, dtype=torch.long, device=parameter.device)
    output = nn.functional.embedding(first_row, parameter, sparse=True) if is_sparse else parameter
    torch.autograd.backward(output, torch.zeros_like(output))
