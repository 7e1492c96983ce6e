"""The names of Trainer's that `attach` relies on and that it does not promise to keep. A test fails if one changes."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import safetensors.torch
import torch
import transformers
from transformers.trainer_utils import has_length

from ckptkit.integrations.deferred import DeferredWrites, can_defer
from ckptkit.integrations.replacing import replaced

ESSENTIAL = (
    "_get_output_dir",
    "_load_best_model",
    "_load_rng_state",
    "_maybe_log_save_evaluate",
    "_push_from_checkpoint",
    "_save_checkpoint",
)
"""Methods without which Trainer has to save by itself."""
WRITERS_OF_WEIGHTS = (("transformers.modeling_utils", "safe_save_file"), ("peft.peft_model", "safe_save_file"))
"""The names under which modules know safetensors' `save_file`. Without one, its files are written in the foreground."""

_LIBRARIES = ("transformers", "trl", "peft", "sentence_transformers")


def missing_from(trainer: Any) -> list[str]:
    return [name for name in ESSENTIAL if not hasattr(trainer, name)]


class Methods:
    """A trainer's own methods, as they were before `attach` put others in their place."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.log_save_evaluate: Callable[..., None] = trainer._maybe_log_save_evaluate
        self.load_best_model: Callable[[], None] = trainer._load_best_model
        self.load_generators: Callable[[str], None] = trainer._load_rng_state
        self.push: Callable[[str], None] = trainer._push_from_checkpoint
        self._save_checkpoint = trainer._save_checkpoint
        self.has_users_save = not _is_of_library(self._save_checkpoint)
        """Whether a subclass of the user's adds to a checkpoint. It may find the folder by `output_dir`."""

    @contextmanager
    def replaced_by(
        self,
        *,
        log_save_evaluate: Callable[..., None],
        save_checkpoint: Callable[..., None],
        load_best_model: Callable[[], None],
    ) -> Iterator[None]:
        """Within this block Trainer does not load the generators either."""
        trainer = self._trainer
        with (
            replaced(trainer, "_maybe_log_save_evaluate", log_save_evaluate),
            replaced(trainer, "_save_checkpoint", save_checkpoint),
            replaced(trainer, "_load_best_model", load_best_model),
            replaced(trainer, "_load_rng_state", lambda *arguments: None),
        ):
            yield

    def save_checkpoint(self, parent: str) -> None:
        """Have Trainer write `checkpoint-N` in another directory, and push nothing."""
        trainer = self._trainer
        with (
            replaced(trainer, "_get_output_dir", lambda *arguments, **options: parent),
            replaced(trainer, "_push_from_checkpoint", lambda *arguments: None),
        ):
            self._save_checkpoint(trainer.model_wrapped, trial=None)

    def can_defer(self) -> bool:
        """Whether the save is known to need no other rank, and to neither change its tensors nor read its files."""
        trainer = self._trainer
        writers = [getattr(trainer, "_save", None), trainer.save_model, self._save_checkpoint]
        writers += filter(None, [getattr(trainer.model, "save_pretrained", None)])
        return all(map(_is_of_library, writers)) and not (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled)


@contextmanager
def deferring(folder: str, deferred: DeferredWrites) -> Iterator[None]:
    """Within this block, what this thread saves in a folder with torch or safetensors is left to `deferred`."""
    thread, torch_save, save_file = threading.get_ident(), torch.save, safetensors.torch.save_file

    def is_ours(path: Any) -> bool:
        is_inside = isinstance(path, str | os.PathLike) and os.fspath(path).startswith(os.path.join(folder, ""))
        return is_inside and threading.get_ident() == thread

    def deferred_torch_save(value: Any, f: Any, *arguments: Any, **options: Any) -> None:
        if is_ours(f) and os.path.basename(f) == transformers.trainer.OPTIMIZER_NAME and not (arguments or options):
            deferred.torch_save(value, os.fspath(f))
        else:
            torch_save(value, f, *arguments, **options)

    def deferred_save_file(tensors: Any, filename: Any, metadata: Any = None) -> None:
        if is_ours(filename) and all(map(can_defer, tensors.values())):
            deferred.save_file(tensors, os.fspath(filename), metadata)
        else:
            save_file(tensors, filename, metadata)

    with ExitStack() as replacements:
        replacements.enter_context(replaced(torch, "save", deferred_torch_save))
        for module, name in (*WRITERS_OF_WEIGHTS, ("safetensors.torch", "save_file")):
            if hasattr(sys.modules.get(module), name):
                replacements.enter_context(replaced(sys.modules[module], name, deferred_save_file))
        yield


@contextmanager
def skipping_with(trainer: Any, skip: Callable[[Any, int], Any]) -> Iterator[None]:
    """Within this block, a resume calls `skip` for a loader without the first so many batches."""
    is_public = hasattr(trainer, "get_resumed_dataloader")  # new in transformers 5.15
    owner, name = (trainer, "get_resumed_dataloader") if is_public else (transformers.trainer, "skip_first_batches")
    with replaced(owner, name, skip):
        yield


def drops_last(dispatcher: Any) -> bool:
    """Whether a loader of Accelerate's leaves out a last batch that is too small for all ranks."""
    return bool(dispatcher.drop_last or getattr(dispatcher, "_drop_last", False))


def miscounts_epochs(loader: Any, accumulation: int) -> bool:
    """Whether a resume would get an epoch's last, shorter step wrong, as it does before transformers 4.57."""
    is_old = tuple(map(int, transformers.__version__.split(".")[:2])) < (4, 57)
    return is_old and has_length(loader) and len(loader) % accumulation != 0


def _is_of_library(method: Any) -> bool:
    return (getattr(method, "__module__", None) or "").partition(".")[0] in _LIBRARIES
