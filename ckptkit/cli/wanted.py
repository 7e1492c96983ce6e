"""`--step` and `--best` for the commands that read a checkpoint of any format."""

from functools import partial

from ckptkit.cli import picking
from ckptkit.foreign.interface import Picker


def picker_for(step: int | None, best: str | None) -> Picker | None:
    """The picker of the checkpoint that the options name. None if neither was given."""
    return None if step is None and best is None else partial(picking.read_chosen, step=step, best=best)
