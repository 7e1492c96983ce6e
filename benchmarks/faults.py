"""The same real faults for each tool, used as its documentation shows: keep two, and resume from the newest.

Peers write each checkpoint straight to its name, and get no fsync or fallback that they don't bring.
"""

import itertools
import logging
import os
import random
import shutil
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

from benchmarks.contestants import DCP, MANAGER, SAFETENSORS, TORCH
from benchmarks.harness import Results, files_in, fresh_processes, scratch
from ckptkit import CheckpointManager, Last
from tests.proofs import ext4
from tests.proofs.scenarios import quietly

TRIALS = 20
GOOD, FAILS, WRONG, LOST = "resumes", "raises", "wrong values", "save lost"

Tensors = dict[str, torch.Tensor]


def _tensors(step: int) -> Tensors:
    """20 MB, and every element says which step it is from."""
    return {f"layer{index}": torch.full((500_000,), float(step)) for index in range(10)}


def _load_dcp(path: Path) -> Tensors:
    dcp.load(tensors := _tensors(0), checkpoint_id=path)
    return tensors


PEERS: dict[str, tuple[Callable[[Tensors, Path], Any], Callable[[Path], Tensors]]] = {
    TORCH: (torch.save, torch.load),
    SAFETENSORS: (safetensors.torch.save_file, safetensors.torch.load_file),
    DCP: (lambda tensors, path: dcp.save(tensors, checkpoint_id=path), _load_dcp),
}


def _saved(run: Path) -> list[Path]:
    return sorted(run.glob("step-*"))


def _save(tool: str, run: Path, step: int) -> None:
    if tool == MANAGER:
        with CheckpointManager(run, keep=Last(2)) as manager:
            manager.save(step, {"model": _tensors(step)})
        return
    run.mkdir(exist_ok=True)
    PEERS[tool][0](_tensors(step), run / f"step-{step:08d}")
    for old in _saved(run)[:-2]:
        shutil.rmtree(old) if old.is_dir() else old.unlink()


def _resume(tool: str, run: Path, at_least: int) -> str:
    try:
        with quietly():
            tensors = CheckpointManager(run).load()["model"] if tool == MANAGER else PEERS[tool][1](_saved(run)[-1])
    except (Exception, dcp.CheckpointException):
        return FAILS
    values = torch.cat(list(tensors.values())).unique().tolist()
    return WRONG if len(values) > 1 else GOOD if values[0] >= at_least else LOST


def _two_saves(tool: str, run: Path) -> Path:
    """Returns the largest file of the newer."""
    for step in (1, 2):
        _save(tool, run, step)
    newest = _saved(run)[-1]
    return max(files_in(newest), key=os.path.getsize) if newest.is_dir() else newest


def flipped_bit(tool: str, directory: Path, chance: random.Random) -> str:
    data = bytearray((path := _two_saves(tool, directory / "run")).read_bytes())
    data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
    path.write_bytes(data)
    return _resume(tool, directory / "run", 1)


def cut_short(tool: str, directory: Path, chance: random.Random) -> str:
    path = _two_saves(tool, directory / "run")
    os.truncate(path, chance.randrange(path.stat().st_size))
    return _resume(tool, directory / "run", 1)


def _save_for_ever(tool: str, run: Path, pipe: Any) -> None:
    torch.set_num_threads(1)
    for step in itertools.count(1):
        _save(tool, run, step)
        pipe.send(step)


def sigkill(tool: str, directory: Path, chance: random.Random) -> str:
    receiver, sender = fresh_processes().Pipe(duplex=False)
    process = fresh_processes().Process(target=_save_for_ever, args=(tool, directory / "run", sender))
    process.start()
    sender.close()
    acknowledged = receiver.recv()
    time.sleep(chance.uniform(0, 0.3))
    process.kill()
    process.join()
    with suppress(EOFError):
        while True:
            acknowledged = receiver.recv()
    return _resume(tool, directory / "run", acknowledged)


def power_cut(tool: str, directory: Path, chance: random.Random) -> str:
    with ext4.mounted(image := ext4.make_image(directory / "disk.img", 96)) as disk:
        _save(tool, disk / "run", 1)
        os.sync()
        _save(tool, disk / "run", 2)
        with ext4.after_a_power_cut(image) as copy:
            return _resume(tool, copy / "run", 2)


def full_disk(tool: str, directory: Path, chance: random.Random) -> str:
    with ext4.mounted(ext4.make_image(directory / "disk.img", 96)) as disk:
        _two_saves(tool, disk / "run")
        (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - chance.randrange(1_000_000, 19_000_000)))
        acknowledged = 2
        with suppress(Exception, dcp.CheckpointException):
            _save(tool, disk / "run", 3)
            acknowledged = 3
        return _resume(tool, disk / "run", acknowledged)


def beside_peers(results: Results, root: Path) -> None:
    logging.getLogger(dcp.__name__).setLevel(logging.CRITICAL)  # it logs a traceback for each failed load
    for fault in (flipped_bit, cut_short, sigkill, power_cut, full_disk):
        print(f"\n{fault.__name__.replace('_', ' ')}, {TRIALS} trials")
        outcomes = {tool: Counter[str]() for tool in (*PEERS, MANAGER)}
        try:
            for trial, tool in itertools.product(range(TRIALS), outcomes):
                with scratch(root / "faults") as directory:
                    outcomes[tool][fault(tool, directory, random.Random(trial))] += 1
        except ext4.NotAllowedError as error:
            print(f"  not run, since it needs a loop device: {error}")
            continue
        for tool, counts in outcomes.items():
            print(f"  {tool:<34}{', '.join(f'{outcome} {count}' for outcome, count in counts.most_common())}")
        results.target(f"ckptkit's failures after {fault.__name__}", TRIALS - outcomes[MANAGER][GOOD], at_most=0)
