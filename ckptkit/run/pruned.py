"""Telling a reader that its checkpoint has been pruned."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ckptkit.errors import CheckpointError, NoCheckpointError
from ckptkit.run.directory import Run
from ckptkit.run.records import inspect
from ckptkit.storage import Storage

_ADVICE = "To keep checkpoints while you read them, take them from follow()"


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
