"""Comparing every element of the tensors that all ranks should have alike, at every save.

Training waits only for the checksums that need the live tensors. Those of the host tensors that this rank writes are
taken from its copy of them, and the ranks compare just before they write: in a background save, both on its thread.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from torch import Tensor

from ckptkit.errors import UnsupportedStateError, abbreviate
from ckptkit.ranks import Collective, failures
from ckptkit.state.capture import Captured
from ckptkit.state.devices import accelerator, fingerprints
from ckptkit.state.table import Spread


class Replicas:
    """One rank's checksums of its replicated tensors. Make it on the thread that trains.

    written_here: the tensors that this rank writes, whose entries keep their values until the save ends.
    by_host: those that some rank has on no accelerator, so that all must take the host's kind of checksum.
    known: what `checksums_of` has already given for this save.
    """

    def __init__(
        self,
        call: Collective,
        captured: Captured,
        written_here: Iterable[str],
        by_host: Collection[str],
        known: Mapping[str, str],
    ) -> None:
        self._call, self._listed = call, captured.tensors
        self._names = replicated(captured) if call.size > 1 else []
        self._checksums = {name: known[name] for name in known.keys() - by_host}
        unknown = set(self._names) - self._checksums.keys()
        on_device = set(on_accelerators(captured, unknown)).difference(by_host)
        self._postponed = unknown.intersection(written_here) - on_device
        self._checksums |= fingerprints.on_device(self._tensors(on_device))
        self._checksums |= fingerprints.checksums(self._tensors(unknown - on_device - self._postponed))
        self.rank_specific: set[str] = set()
        """On rank 0, after `compare`: the entries in which tensors that it lacks differ between other ranks."""

    def compare(self) -> None:
        """Gather the checksums, and raise on rank 0 if a tensor of its own differs anywhere. A reply must follow."""
        checksums = self._checksums | fingerprints.checksums(self._tensors(self._postponed))
        by_entry: dict[str, dict[str, str]] = {}
        for name in self._names:
            by_entry.setdefault(self._listed[name].entry, {})[name] = checksums[name]
        reports = self._call.gather(by_entry)
        if all(report == by_entry for report in reports):
            return
        by_tensor: dict[tuple[str, str], dict[int, str]] = {}
        for member, report in zip(self._call.members, reports, strict=True):
            for entry, theirs in report.items():
                for name, checksum in theirs.items():
                    by_tensor.setdefault((entry, name), {})[member] = checksum
        differing = {}
        for (entry, name), by_rank in by_tensor.items():
            [(usual, _)] = Counter(by_rank.values()).most_common(1)
            if odd_ranks := [member for member, checksum in by_rank.items() if checksum != usual]:
                if name in checksums:
                    differing[name] = odd_ranks
                self.rank_specific.add(entry)
        refuse_differing(differing)

    def _tensors(self, names: Iterable[str]) -> dict[str, Tensor]:
        return {name: self._listed[name].tensor for name in names}


def checksums_of(captured: Captured, names: Collection[str]) -> dict[str, str]:
    """Each tensor's checksum, in this order, made on its accelerator if it has one."""
    tensors = {name: captured.tensors[name].tensor for name in names}
    found = fingerprints.on_device({name: tensors[name] for name in on_accelerators(captured, names)})
    found |= fingerprints.checksums({name: each for name, each in tensors.items() if name not in found})
    return {name: found[name] for name in names}


def replicated(captured: Captured) -> list[str]:
    return [name for name, each in captured.tensors.items() if each.spread is Spread.REPLICATED]


def on_accelerators(captured: Captured, names: Iterable[str]) -> list[str]:
    return [name for name in names if accelerator.has_streams(accelerator.device_of(captured.tensors[name].tensor))]


def refuse_differing(ranks_by_tensor: Mapping[str, Collection[int]]) -> None:
    """Raise if there is any tensor that some ranks have otherwise than the rest."""
    if ranks_by_tensor:
        culprits = failures.name_ranks(sorted({rank for ranks in ranks_by_tensor.values() for rank in ranks}))
        raise UnsupportedStateError(
            f"{abbreviate(list(ranks_by_tensor), 3)} should be the same on every rank, and differ on {culprits}. If "
            "that is meant, put the module and its optimizer in the state as ckptkit.PerRank(...). If not, a replica "
            "has drifted or is corrupt: restore the last checkpoint. They also drift if a layer is unfrozen and DDP "
            "is not made again, since it averages only what was trainable when it was made."
        )
