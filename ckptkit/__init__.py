"""Atomic, durable and verified checkpoints for PyTorch.

save, load           torch.save and torch.load, made safe
CheckpointManager    a directory of rolling checkpoints, kept by Last, Every and Best
attach               the same for Hugging Face's Trainer and for Lightning, in one line
ResumableLoader      a DataLoader that resumes at the next batch
Trainable, PerRank   mark a module whose frozen part is saved once, or that differs between ranks
Files                an entry of the state that another tool writes and reads
Mirror               a second place for a run, which survives the loss of the machine
load_weights         only the weights, from a run, a checkpoint or a file
verify               check checkpoints without loading them
"""

import importlib as _importlib
import typing as _typing

from ckptkit.errors import (
    CheckpointError,
    CheckpointWarning,
    CorruptCheckpointError,
    DirectoryInUseError,
    NoCheckpointError,
    Preempted,
    RankError,
    StateMismatchError,
    UnsupportedStateError,
)
from ckptkit.job import workers as _workers  # noqa: F401  # before the program starts any
from ckptkit.run.version import VERSION as __version__  # noqa: F401

if _typing.TYPE_CHECKING:
    from ckptkit.data.loader import ResumableLoader
    from ckptkit.dropin import load, save
    from ckptkit.integrations.attaching import attach
    from ckptkit.manager import CheckpointManager
    from ckptkit.readers.verifying import verify
    from ckptkit.run.mirror import Mirror
    from ckptkit.run.records import Checkpoint
    from ckptkit.run.rules import Best, Every, Last
    from ckptkit.state.files import Files
    from ckptkit.state.trainable import Trainable
    from ckptkit.state.walk import PerRank
    from ckptkit.weights.loading import load_weights

__all__ = [
    "Best",
    "Checkpoint",
    "CheckpointError",
    "CheckpointManager",
    "CheckpointWarning",
    "CorruptCheckpointError",
    "DirectoryInUseError",
    "Every",
    "Files",
    "Last",
    "Mirror",
    "NoCheckpointError",
    "PerRank",
    "Preempted",
    "RankError",
    "ResumableLoader",
    "StateMismatchError",
    "Trainable",
    "UnsupportedStateError",
    "attach",
    "load",
    "load_weights",
    "save",
    "verify",
]

# Imported on first use, so that `ckptkit verify` never pays for torch.
_LAZY = {
    "Best": "run.rules",
    "Checkpoint": "run.records",
    "CheckpointManager": "manager",
    "Every": "run.rules",
    "Files": "state.files",
    "Last": "run.rules",
    "Mirror": "run.mirror",
    "PerRank": "state.walk",
    "ResumableLoader": "data.loader",
    "Trainable": "state.trainable",
    "attach": "integrations.attaching",
    "load": "dropin",
    "load_weights": "weights.loading",
    "save": "dropin",
    "verify": "readers.verifying",
}

if not _typing.TYPE_CHECKING:  # hidden from type checkers, which would otherwise accept any name

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'ckptkit' has no attribute {name!r}")
        value = globals()[name] = getattr(_importlib.import_module(f"ckptkit.{_LAZY[name]}"), name)
        return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
