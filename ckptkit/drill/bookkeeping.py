"""The parts of a framework's checkpoint that differ between any two runs, and on which no training depends."""

from dataclasses import replace

from ckptkit.run.formats.tool_paths import TRAINER
from ckptkit.weights.diff_leaves import Flat, Keys

_OF_TRAINER = ("trainer_state.json", "training_args.bin")
"""The log has times, and the arguments may have a directory for each run."""


def without_bookkeeping(flat: Flat) -> Flat:
    return replace(flat, leaves={keys: leaf for keys, leaf in flat.leaves.items() if not _is_bookkeeping(keys)})


def _is_bookkeeping(keys: Keys) -> bool:
    return keys[0] == TRAINER and keys[1] in _OF_TRAINER
