"""A save that one rank makes by itself, after its process group has been destroyed."""

import os
from collections.abc import Mapping
from typing import Any

from ckptkit.errors import UnsupportedStateError, abbreviate, warn
from ckptkit.ranks import Ranks
from ckptkit.run.directory import Run
from ckptkit.run.order import Order
from ckptkit.state import parallelism
from ckptkit.state.walk import show


def check_save_without_group(ranks: Ranks, run: Run, step: int, entries: Mapping[str, Any], *, is_full: bool) -> None:
    """Refuse the save if it needs what other ranks hold, or would replace their checkpoint.

    Any other full save is made, with a warning: it may be the only record of a run that has ended.
    """
    # Without a group of its own, the manager may have been made after the group was destroyed.
    if ranks.has_group or (ranks.last_size == 1 and os.environ.get("WORLD_SIZE", "1") == "1"):
        return
    # A weights-only checkpoint says nothing of the other entries, and one rank may rightly have saved it alone.
    committed = Order.of(run).committed
    full = [record for record in committed if not record.checkpoint.weights_only] or committed
    manifest = full[0].manifest if full else None
    size = max(ranks.last_size, manifest.world_size if manifest else 1)
    if size == 1:
        return
    needed = {name for name, value in entries.items() if parallelism.is_divided(value)}
    needed.update(name for name in (manifest.per_rank if manifest else ()) if is_full or name in entries)
    cause = f"the process group of {size} ranks is gone, so this process would save alone"
    remedy = "Save on every rank before destroy_process_group()."
    if needed:
        where = abbreviate([show((name,)) for name in sorted(needed)])
        raise UnsupportedStateError(f"{cause}, and the other ranks hold parts of {where}. {remedy}")
    if is_full and manifest and manifest.step == step and manifest.world_size > 1 and manifest.files_of("state"):
        raise UnsupportedStateError(
            f"{cause}, and replace their checkpoint of step {step} by one that lacks the other ranks' random numbers. "
            f"{remedy} For the weights alone, pass weights_only=True."
        )
    if is_full:
        warn(f"{cause}, without the other ranks' random numbers: a resume will not be exact. {remedy}")
