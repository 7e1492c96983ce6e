"""Looking ahead at the start of a loop: how large will a save be, and will the disk and the host buffer hold it?"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import SGD, Optimizer

from ckptkit.engine.saving import plan
from ckptkit.engine.saving.protocol import Save
from ckptkit.run.records import is_usable
from ckptkit.run.rules import Best, Last
from ckptkit.run.writer import RunWriter
from ckptkit.state import parallelism, torch_private
from ckptkit.state.devices.sharded import is_dtensor
from ckptkit.state.table import Spread
from ckptkit.state.walk import leaves
from ckptkit.storage.progress import size_text


class Outlook(NamedTuple):
    """What a loop is going to do."""

    last_step: int
    saves: float
    """How many saves it will make. Infinite if that goes by time."""


class Forecast:
    """The size of a state's saves, once its fresh optimizers have made their moments."""

    def __init__(self, save: Save, state: Mapping[str, Any]) -> None:
        self._disk_ranks = save.call.disks.beside(save.call.rank)
        self._position = self._disk_ranks.index(save.call.rank)
        self._ranks_on_host = save.assignment.ranks_on_host
        self._size_on_disk = save.assignment.disk_size
        self._fresh = [leaf for _, leaf in leaves(state) if isinstance(leaf, Optimizer) and not _state_of(leaf)]
        self._own = self._replicated = 0
        for each in save.captured.tensors.values():
            if each.spread >= Spread.PER_RANK:
                self._own += each.tensor.nbytes
            else:
                self._replicated += each.tensor.nbytes

    def size_on_disk(self) -> int:
        """The bytes that a checkpoint of this state will take on this disk. Only its owner knows them."""
        own, replicated = self._growth()
        return self._size_on_disk + own * len(self._disk_ranks) + replicated

    def size_to_stage(self) -> int:
        """The bytes that this rank will copy in a background save, rather too many than too few."""
        own, replicated = self._growth()
        replicated += self._replicated
        share = max(plan.SMALLEST_SHARE, replicated // len(self._disk_ranks))
        has_a_share = self._position * share < replicated
        return self._own + own + has_a_share * min(replicated, share * 5 // 4)

    def memory_for_this_rank(self, free_memory: int | None) -> int | None:
        return free_memory and free_memory // self._ranks_on_host

    def _growth(self) -> tuple[int, int]:
        """The bytes of the fresh optimizers' state: this rank's own, and those that all ranks have."""
        sizes = {True: 0, False: 0}
        for optimizer in self._fresh:
            tensors = [leaf for _, leaf in leaves(list(_state_of(optimizer).values())) if isinstance(leaf, Tensor)]
            for tensor in tensors or _expected_moments(optimizer):
                local = torch_private.local_tensor(tensor) if is_dtensor(tensor) else tensor
                if not local.is_sparse:
                    sizes[is_dtensor(tensor) or parallelism.is_zero(optimizer)] += local.nbytes
        return sizes[True], sizes[False]


def warning_about_room(writer: RunWriter, size: int, outlook: Outlook) -> str | None:
    """For rank 0: a warning if the disk will fill up before the loop ends, as far as that can be known."""
    free, rules = writer.run.storage.free_space(writer.run.path), writer.home.rules
    present = [each.checkpoint for each in writer.home.inventory.records.values() if is_usable(each)]
    kept = math.inf
    if rules is not None:
        whole = [rule for rule in rules if not rule.weights_only]
        kept = max([1, *(rule.n for rule in whole if isinstance(rule, Last))])
        for rule in whole:
            if isinstance(rule, Best):
                kept += rule.n
            elif not isinstance(rule, Last) and isinstance(rule.interval, int):
                kept += max(0, outlook.last_step // rule.interval - 1)
    at_once = min(kept + 1, len(present) + outlook.saves)
    if free is None or at_once == math.inf or at_once * size <= (room := free + sum(each.size for each in present)):
        return None
    return (
        f"{writer.run.path} will run out of room: it must hold up to {at_once:.0f} checkpoints of about "
        f"{size_text(size)} at once, counting the one being written, and has room for {size_text(room)}. "
        "Keep fewer with keep=, or free some space."
    )


def _state_of(optimizer: Optimizer) -> Mapping[Any, Any]:
    return parallelism.local_optimizer(optimizer).state


def _expected_moments(optimizer: Optimizer) -> list[Tensor]:
    """A parameter stands in for each moment that the optimizer is likely to keep for it."""
    moments: list[Tensor] = []
    local = parallelism.local_optimizer(optimizer)
    for group in local.param_groups:
        count = 2 if "betas" in group else int(not isinstance(local, SGD) or bool(group["momentum"]))
        moments += [each for each in group["params"] if each.requires_grad and not is_lazy(each)] * count
    return moments
