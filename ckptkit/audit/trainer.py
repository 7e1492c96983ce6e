"""A checkpoint folder of Hugging Face's Trainer, which resumes without complaint from one that lacks parts."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ckptkit.audit.folders import verify_parts
from ckptkit.audit.report import Item, combined
from ckptkit.audit.scope import Scope
from ckptkit.audit.torch_files import read_pickle
from ckptkit.errors import FormatError, Problem
from ckptkit.formats import pickles
from ckptkit.storage.base import read_bytes

FOLDER = re.compile(r"checkpoint-([0-9]{1,18})")
TRAINING_STATE = re.compile(r"(rank\d+-of-\d+-)?(optimizer|scheduler|scaler|rng_state).*")
"""The start of the path of anything that only a resume needs."""

_STATE, _ARGUMENTS = "trainer_state.json", "training_args.bin"
_RNG = re.compile(r"rng_state_([0-9]{1,6})\.pth")
_DEEPSPEED = re.compile(r"global_step[0-9]+")
_MAX_RANKS = 1 << 20


def is_trainers(name: str, names: Collection[str]) -> bool:
    """Its output directory has the first two files too, and is no checkpoint."""
    has_own_file = _STATE in names or _ARGUMENTS in names
    return has_own_file and bool(FOLDER.fullmatch(name) or any(map(TRAINING_STATE.fullmatch, names)))


def verify_trainer_folder(scope: Scope, path: str) -> Item:
    names, parts = scope.storage.names(path), verify_parts(scope, path)
    arguments, problems, step = _arguments(scope, path), [], None
    try:
        step = _global_step(scope, path)
    except FileNotFoundError:
        problems.append(Problem(_STATE, "the file is missing, so the save never finished"))
    except FormatError as error:
        problems.append(Problem(_STATE, str(error)))
    found = (part.path[len(path) + 1 :] for part in parts)
    if not any(name != _ARGUMENTS and not TRAINING_STATE.fullmatch(name) for name in found):
        problems.append(Problem("model.safetensors", "the weights are missing"))
    weights_only = arguments.get("save_only_model", step is not None and not any(map(TRAINING_STATE.fullmatch, names)))
    if not weights_only:
        problems += _missing_state(names, arguments)
    item = combined(path, "trainer", parts, problems)
    return replace(item, step=step, note="weights only" if weights_only and item.is_sound else item.note)


def _missing_state(names: list[str], arguments: dict[str, Any]) -> list[Problem]:
    problems = []
    if not any(map(_DEEPSPEED.fullmatch, names)):  # DeepSpeed keeps both in that folder
        for part in ("optimizer", "scheduler"):
            if not any(part in name and TRAINING_STATE.fullmatch(name) for name in names):
                problems.append(Problem(f"{part}.pt", "the file is missing, and Trainer would start a fresh optimizer"))
    if arguments.get("save_on_each_node"):  # each node has only its own ranks' files
        return problems
    ranks = pickles.contents(arguments.get("distributed_state")).get("num_processes")
    if type(ranks) is not int or ranks > _MAX_RANKS:
        ranks = max((int(match[1]) + 1 for match in map(_RNG.fullmatch, names) if match), default=1)
    expected = [f"rng_state_{rank}.pth" for rank in range(ranks)] if ranks > 1 else ["rng_state.pth"]
    absent = sorted(set(expected).difference(names))
    return problems + [Problem(name, "the file is missing, so its random numbers would not go on") for name in absent]


def _global_step(scope: Scope, path: str) -> int:
    with scope.storage.open(scope.storage.join(path, _STATE)) as reader:
        data = read_bytes(reader, 0, reader.size)
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        return int(json.loads(data)["global_step"])  # not our own parser: its losses may be NaN
    raise FormatError("cut short or altered" if data else "the file is empty")


def _arguments(scope: Scope, path: str) -> dict[str, Any]:
    with suppress(FileNotFoundError, FormatError), scope.storage.open(scope.storage.join(path, _ARGUMENTS)) as reader:
        return pickles.contents(read_pickle(reader))
    return {}
