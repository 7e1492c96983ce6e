"""What remains of Lightning's signal handlers under `attach`, where the job saves between two steps."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ckptkit.errors import Preempted
from ckptkit.integrations.lightning.private import Internals
from ckptkit.integrations.replacing import replaced
from ckptkit.job.signals import programs_handler


@contextmanager
def requeueing(trainer: Any, internals: Internals) -> Iterator[None]:
    """Within this block, Slurm's signal has Lightning requeue the job as before, but only once the step is saved."""
    cluster, was_asked = internals["cluster"], False
    number = getattr(cluster, "requeue_signal", None) if getattr(cluster, "auto_requeue", False) else None
    is_main = threading.current_thread() is threading.main_thread()
    if number is None or not is_main or signal.getsignal(number) not in (None, signal.SIG_DFL):
        yield
        return

    def requeue() -> None:
        with replaced(trainer, "save_checkpoint", lambda *arguments, **options: None):
            internals["requeue"](number, None)

    def handle(*arguments: Any) -> None:
        nonlocal was_asked
        if programs_handler(signal.SIGUSR1) is signal.getsignal(signal.SIGUSR1):  # no job is training
            requeue()
        else:
            was_asked = True
            signal.raise_signal(signal.SIGUSR1)  # the user may have chosen a signal that stops no job

    signal.signal(number, handle)
    try:
        yield
    except Preempted as stop:
        if was_asked or stop.code == 128 + number:
            requeue()
        raise
    finally:
        signal.signal(number, signal.SIG_DFL)


@contextmanager
def outliving_children(trainer: Any) -> Iterator[None]:
    """Lightning kills rank 0 when a rank that it launched ends with any status but 0, as all do at a notice."""
    try:
        yield
    except Preempted:
        getattr(trainer.strategy.launcher, "procs", []).clear()
        raise
