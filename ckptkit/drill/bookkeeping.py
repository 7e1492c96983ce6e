"""The parts of a framework's checkpoint that differ between any two runs, and on which no training depends."""

from dataclasses import replace

from ckptkit.run.formats.tool_paths import LIGHTNING, TRAINER
from ckptkit.weights.diff_leaves import Flat, Keys

_OF_TRAINER = ("trainer_state.json", "training_args.bin")
"""The log has times, and the arguments may have a directory for each run."""
_OF_LIGHTNINGS_CALLBACKS = frozenset(
    ("time_elapsed", "dirpath", "best_model_path", "best_k_models", "kth_best_model_path", "last_model_path")
) | {"best_model_score", "kth_value", "current_score"}
"""Timer's time, and ModelCheckpoint's record of its files, which it drops when the logger has a new directory."""


def without_bookkeeping(flat: Flat) -> Flat:
    return replace(flat, leaves={keys: leaf for keys, leaf in flat.leaves.items() if not _is_bookkeeping(keys)})


def _is_bookkeeping(keys: Keys) -> bool:
    if keys[0] == LIGHTNING:
        is_of_callback = "callbacks" in keys and not _OF_LIGHTNINGS_CALLBACKS.isdisjoint(keys)
        return is_of_callback or not {"hyper_parameters", "datamodule_hyper_parameters"}.isdisjoint(keys[:4])
    # Under Lightning these may be a speed, or the time at which the script started.
    is_noted = keys[0] == "progress" and not {"logged", "hyperparameters"}.isdisjoint(keys[:5])
    return is_noted or (keys[0] == TRAINER and keys[1] in _OF_TRAINER)
