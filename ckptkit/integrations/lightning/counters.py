"""Lightning's counts of epochs and batches, and where in the data they say that a checkpoint was made."""

from typing import Any, NamedTuple

from ckptkit.integrations.lightning.private import Internals


class Place(NamedTuple):
    epoch: int
    batches: int
    """How many of the epoch's are done. 0 between two epochs."""


def place_of_own(internals: Internals, *, is_mid_epoch: bool) -> Place:
    """For a checkpoint of `attach`. An epoch that a stop has cut short is counted as complete, and goes on."""
    epochs = internals["epochs"].current
    if not is_mid_epoch:
        return Place(epochs.completed, 0)
    return Place(epochs.started - 1, internals["batches"].current.processed)


def place_of_foreign(internals: Internals, batches_in_epoch: float) -> Place:
    """For a checkpoint that Lightning wrote by itself, in whichever hook."""
    epochs, batches = internals["epochs"].current, internals["batches"]
    is_open, done = epochs.started > epochs.completed, batches.current.processed
    if epochs.ready > epochs.started or not epochs.started:  # the batches are still those of the epoch before
        return Place(epochs.completed, 0)
    epoch = epochs.completed - (not is_open)
    is_over = (batches.is_last_batch and done == batches.current.ready) or done >= batches_in_epoch
    return Place(epoch + 1, 0) if is_over else Place(epoch, done)


def is_within_batch(internals: Internals) -> bool:
    """Whether Lightning saved after a batch's work, and before it counted that step for its loggers."""
    epochs, batches = internals["epochs"].current, internals["batches"].current
    return bool(epochs.started > epochs.processed and 0 < batches.processed == batches.ready)


def go_to(internals: Internals, place: Place) -> None:
    """Set the counts as they are before an epoch's start, and those of its batches as they are after the last."""
    epochs, batches = internals["epochs"], internals["batches"]
    _set(epochs.total, place.epoch)
    _set(epochs.current, place.epoch)
    _set(batches.total, batches.total.processed)
    if place.batches:
        set_batches(internals, place.batches)


def set_batches(internals: Internals, done: int) -> None:
    """Set the counts of the batches in an epoch that goes on."""
    _set(internals["batches"].current, done)
    internals["batches"].is_last_batch = False


def _set(tracker: Any, count: int) -> None:
    tracker.ready = tracker.started = tracker.processed = tracker.completed = count
