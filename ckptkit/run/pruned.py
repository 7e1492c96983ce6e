"""Finding a reader's checkpoint again, or telling the reader that it has been pruned."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ckptkit.errors import CheckpointError, NoCheckpointError
from ckptkit.run import names
from ckptkit.run.directory import Run
from ckptkit.run.records import Checkpoint, Committed, inspect
from ckptkit.storage import Storage

_ADVICE = "To keep checkpoints while you read them, take them from follow()"


def present_path(storage: Storage, path: str, checkpoint: Checkpoint) -> str:
    """Where a checkpoint lies now. After a roll-back, a Trainer's has moved, and another may have its name."""
    there = inspect(storage, path)
    if there.has_place and not (isinstance(there, Committed) and there.manifest.created != checkpoint.created):
        return path
    run = Run(storage, names.split_slot(storage, path)[0])
    for each in (run.inspect(slot) for slot in run.slots() if slot.step == checkpoint.step):
        if isinstance(each, Committed) and each.manifest.created == checkpoint.created:
            return each.path
    raise NoCheckpointError(f"{path} has been pruned. {_ADVICE}")


@contextmanager
def explaining_loss(storage: Storage, path: str, *, was_checkpoint: bool) -> Iterator[None]:
    """Read a path inside this `with`, so that an error that comes of its having been pruned says so.

    was_checkpoint: whether a checkpoint is known to have been there. Otherwise the path may just be wrong.
    """
    try:
        yield
    except (FileNotFoundError, CheckpointError, ValueError) as error:
        if was_checkpoint and not inspect(storage, path).has_place:
            raise NoCheckpointError(f"{path} has been pruned. {_ADVICE}") from None
        if isinstance(error, FileNotFoundError) and error.filename == path:
            with suppress(OSError, ValueError):
                if Run(storage, storage.split(path)[0]).slots():
                    error.strerror = f"{error.strerror}. If it was a checkpoint, it has been pruned. {_ADVICE}"
        raise
