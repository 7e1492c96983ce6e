"""The lock that gives a run directory one writer."""

import os
import weakref

from ckptkit.errors import CheckpointError, DirectoryInUseError
from ckptkit.run import names
from ckptkit.run.directory import Run
from ckptkit.storage import Lock
from ckptkit.storage.lock_probe import lock_beside_probes
from ckptkit.storage.thread_locks import ForkSafeLock

_holders: "weakref.WeakValueDictionary[tuple[int, str], WriterLock]" = weakref.WeakValueDictionary()


class WriterLock:
    """Another process is refused. Within one process, the newer writer closes the older."""

    def __init__(self, run: Run) -> None:
        self.turn = ForkSafeLock()
        """Held through a save or a restore, so that a newer writer waits for it before it takes over."""
        self._run = run
        self._lock: Lock | None = None
        self._owner: int | None = None
        self._closed_because: str | None = None

    def is_held(self) -> bool:
        """Whether this writer holds the run's lock.

        False before the first write, in a forked child, and once the lock's file was removed or replaced.
        """
        return self._owner == os.getpid() and (self._lock is None or self._lock.is_held())

    @property
    def keeps_everyone_out(self) -> bool:
        """Whether what others left unfinished here is certain to be dead. Never on a store, which has no locks."""
        return self._lock is not None and self._run.storage.locks_reach_everyone(self._run.path)

    def is_held_by_another(self) -> bool:
        storage, path = self._run.storage, self._run.path
        if self.is_held():
            return False
        try:
            if lock := storage.lock(storage.join(path, names.LOCK)):
                lock.release()
        except BlockingIOError:
            return True
        return False

    def take(self) -> None:
        storage, path = self._run.storage, self._run.path
        self.release()
        self._run.slots()  # raises for a link to nothing
        self._run.refuse_checkpoint_directory()
        storage.make_dir(path)
        key = (os.getpid(), storage.identity(path))
        if (older := _holders.get(key)) is not None:
            older.close("a newer manager in this process has taken the directory over")
        try:
            self._lock = lock_beside_probes(storage, storage.join(path, names.LOCK))
        except BlockingIOError:
            raise DirectoryInUseError(
                f"another process is saving checkpoints to {path}: stop it, or use another directory"
            ) from None
        self._owner, _holders[key] = os.getpid(), self

    def release(self) -> None:
        if self._lock is not None and self._owner == os.getpid():
            self._lock.release()
        self._lock = self._owner = None
        for key in [key for key, holder in _holders.items() if holder is self]:
            del _holders[key]

    def close(self, reason: str = "it is closed") -> None:
        with self.turn:
            self._closed_because = self._closed_because or reason
            self.release()

    def check_open(self) -> None:
        if self._closed_because:
            raise CheckpointError(f"the manager of {self._run.path} cannot save: {self._closed_because}")
