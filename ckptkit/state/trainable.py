"""`Trainable`: a module whose frozen parameters are not written at every save."""

from torch import nn

from ckptkit.run.formats.shards import Box
from ckptkit.state.capture import capture
from ckptkit.state.devices import fingerprints
from ckptkit.state.table import Freezing
from ckptkit.state.walk import Marker, Path, unmarked


class Trainable(Marker):
    """In a state, marks a module whose frozen parameters are left out of checkpoints while they don't change.

    save_frozen: write them once for the run. False writes them nowhere, for a script that loads them from elsewhere.
    """

    def __init__(self, model: nn.Module, *, save_frozen: bool = True) -> None:
        if not isinstance(unmarked(model), nn.Module):
            raise TypeError(f"Trainable takes a module, not a {type(model).__name__}")
        super().__init__(model)
        original: dict[Path, tuple[Box | None, str]] = {}
        self._freezing = Freezing(bool(save_frozen), original)
        if not save_frozen:
            tensors = capture({"model": self}, "model", weights_only=True, alone=True).tensors
            checksums = fingerprints.cached_checksums(
                {name: each.tensor for name, each in tensors.items() if each.frozen}
            )
            original.update(
                (each.frozen.path, (each.box, checksums[name])) for name, each in tensors.items() if each.frozen
            )
