"""A GPT-2-sized state with Adam's moments: saving, restoring, memory and `ckptkit verify`."""

import subprocess
import sys
import zipfile
from functools import partial
from pathlib import Path

import torch

import ckptkit
from benchmarks import states
from benchmarks.contestants import DROP_IN, LOAD, MANAGER, RESTORE, SAVE, TORCH
from benchmarks.harness import (
    MIB,
    RAW_MODES,
    Results,
    extra_memory,
    files_in,
    in_new_process,
    raw_transfer,
    scratch,
    set_cache,
    timed,
    touch_free_memory,
)


def saving(results: Results, root: Path) -> None:
    state = states.gpt2(trained=True)

    def save(name: str) -> float:
        with scratch(root / "save") as directory:
            return timed(lambda: SAVE[name](state, directory))

    def raw(direct: bool, threads: int) -> float:
        with scratch(root / "save") as directory:
            return raw_transfer(directory / "raw", states.size_of(state), write=True, direct=direct, threads=threads)

    contestants = {name: partial(save, name) for name in SAVE} | {n: partial(raw, *m) for n, m in RAW_MODES.items()}
    times = results.race("Durable save", contestants)
    fastest_peer = min(times[name] for name in SAVE if name not in (MANAGER, DROP_IN))
    results.target("manager.save / fastest peer", times[MANAGER] / fastest_peer, at_most=0.75)
    results.target("manager.save / raw write", times[MANAGER] / min(map(times.__getitem__, RAW_MODES)), at_most=1.2)
    results.target("ckptkit.save / torch.save + fsync", times[DROP_IN] / times[TORCH], at_most=0.8)


def _write(names: list[str], root: Path) -> None:
    state = states.gpt2(trained=True)
    for name in names:
        (root / name).mkdir()
        SAVE[name](state, root / name)


def _restore(name: str, directory: Path, warm: bool, touched: int = 0) -> float:
    state = states.gpt2(trained=False)
    set_cache(directory, warm)
    if touched:
        touch_free_memory(touched)
    elapsed = timed(lambda: RESTORE[name](state, directory))
    assert all(moments["step"] == 1 for moments in state["optimizer"].state.values()) and state["optimizer"].state
    return elapsed


def _load(name: str, directory: Path, warm: bool, touched: int = 0) -> float:
    set_cache(directory, warm)
    if touched:
        touch_free_memory(touched)
    return timed(lambda: LOAD[name](directory))


def restoring(results: Results, root: Path) -> None:
    with scratch(root / "restore") as saved:
        in_new_process(_write, list(RESTORE | LOAD), saved)
        for cache, warm, bound_on_load in (("cold", False, 1.2), ("warm", True, 1.4)):
            contestants = {name: partial(in_new_process, _restore, name, saved / name, warm) for name in RESTORE}
            times = results.race(f"Restore, {cache} cache", contestants)
            what = f"manager.restore / torch.load + load_state_dict, {cache}"
            results.target(what, times[MANAGER] / times[TORCH], at_most=0.6)
            contestants = {name: partial(in_new_process, _load, name, saved / name, warm) for name in LOAD}
            times = results.race(f"Load, {cache} cache", contestants)
            results.target(f"ckptkit.load / torch.load, {cache}", times[DROP_IN] / times[TORCH], at_most=bound_on_load)


def rolling_back(results: Results, root: Path) -> None:
    def roll_back(name: str) -> float:
        set_cache(saved / name, warm=True)
        return timed(lambda: RESTORE[name](state, saved / name))

    def refuse() -> None:
        try:
            RESTORE[MANAGER](wrong, saved / MANAGER)
        except ckptkit.StateMismatchError:
            return
        raise AssertionError("a model with a layer too few was restored")

    state, wrong = states.gpt2(trained=True), states.gpt2(trained=False, layers=states.LAYERS - 1)
    with scratch(root / "restore") as saved:
        in_new_process(_write, [TORCH, MANAGER], saved)
        contestants = {name: partial(roll_back, name) for name in (TORCH, MANAGER)}
        times = results.race(
            "Roll-back into live objects, warm cache", contestants | {"refusal": partial(timed, refuse)}
        )
    results.target("a roll-back / torch.load + load_state_dict", times[MANAGER] / times[TORCH], at_most=0.25)
    results.target("refusing a wrong model / a roll-back", times["refusal"] / times[MANAGER], at_most=0.1)


def restoring_into_touched_memory(results: Results, root: Path) -> None:
    """No targets: it shows how much of a restore's time goes to a virtual machine's host."""
    with scratch(root / "restore") as saved:
        in_new_process(_write, [TORCH, MANAGER, DROP_IN], saved)
        for cache, warm in (("cold", False), ("warm", True)):
            runs = {f"{name}, restore": (_restore, name) for name in (TORCH, MANAGER)}
            runs |= {f"{name}, load": (_load, name) for name in LOAD}
            contestants = {
                title: partial(in_new_process, work, name, saved / name, warm, 4 << 30)
                for title, (work, name) in runs.items()
            }
            results.race(f"After touching free memory, {cache} cache", contestants)


def _memory_to_save(directory: Path, layers: int) -> tuple[float, int]:
    state = states.gpt2(trained=True, layers=layers)
    return extra_memory(lambda: SAVE[MANAGER](state, directory)), states.size_of(state)


def _memory_to_restore(directory: Path, layers: int, is_live: bool) -> float:
    """In MiB, beyond what the restored objects hold."""
    state = states.gpt2(trained=is_live, layers=layers)
    before = states.size_of(state)
    return extra_memory(lambda: RESTORE[MANAGER](state, directory)) - (states.size_of(state) - before) / MIB


def memory(results: Results, root: Path) -> None:
    print("\nExtra memory")
    for layers in (states.LAYERS, 4 * states.LAYERS):
        with scratch(root / "memory") as directory:
            to_save, size = in_new_process(_memory_to_save, directory, layers)
            to_resume, to_roll_back = (
                in_new_process(_memory_to_restore, directory, layers, live) for live in (False, True)
            )
        results.target(f"MiB to save {size / 1e9:.1f} GB", to_save, at_most=256)
        results.target(f"MiB to resume {size / 1e9:.1f} GB, beyond the new moments", to_resume, at_most=256)
        results.target(f"MiB to roll back {size / 1e9:.1f} GB", to_roll_back, at_most=256)


def verifying(results: Results, root: Path) -> None:
    def command(path: Path) -> float:
        set_cache(path, warm=False)
        line = [sys.executable, "-m", "ckptkit", "verify", str(path)]
        return timed(lambda: subprocess.run(line, check=True, capture_output=True))

    def call() -> float:
        set_cache(large, warm=False)
        return timed(lambda: ckptkit.verify(large))

    def raw(direct: bool, threads: int) -> float:
        set_cache(large, warm=False)
        sizes = {path: path.stat().st_size for path in files_in(large) if path.suffix == ".safetensors"}
        return sum(raw_transfer(*file, write=False, direct=direct, threads=threads) for file in sizes.items())

    with scratch(root / "verify") as saved:
        in_new_process(_write, [MANAGER], saved)
        large, tiny = saved / MANAGER, saved / "tiny"
        SAVE[MANAGER]({"step": 1}, tiny)
        contestants = {
            "the command, tiny checkpoint": partial(command, tiny),
            "the command": partial(command, large),
            "ckptkit.verify": call,
        }
        times = results.race("Verify, cold cache", contestants | {n: partial(raw, *m) for n, m in RAW_MODES.items()})
    fastest_raw = min(map(times.__getitem__, RAW_MODES))
    results.target("seconds for `ckptkit verify` to start", times["the command, tiny checkpoint"], at_most=0.4)
    results.target("verify's speed / raw read's, once started", fastest_raw / times["ckptkit.verify"], at_least=0.8)
    results.target("verify's speed / raw read's, start included", fastest_raw / times["the command"], at_least=0.8)


_COMMAND_WITH_PEAK = """
import atexit, sys
from ckptkit.cli import main
atexit.register(lambda: print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]))
main(sys.argv[1:])
"""


def _peak_of_command(*arguments: object) -> float:
    """In MiB."""
    line = [sys.executable, "-c", _COMMAND_WITH_PEAK, *map(str, arguments)]
    return int(subprocess.check_output(line).split()[-1]) / 1024


def on_a_torch_file(results: Results, root: Path) -> None:
    with scratch(root / "commands") as saved:
        in_new_process(_write, [TORCH, MANAGER], saved)
        path, peaks = saved / TORCH / "state.pt", []
        set_cache(saved / TORCH, warm=True)
        contestants = {
            "zipfile's testzip, as a call": lambda: timed(lambda: zipfile.ZipFile(path).testzip()),
            "ckptkit verify, as a command": lambda: timed(lambda: peaks.append(_peak_of_command("verify", path))),
        }
        testzip, verify = results.race("Checking a torch file, warm cache", contestants).values()
        results.target("ckptkit verify / testzip", verify / testzip, at_most=0.5)
        results.target("MiB for ckptkit verify", max(peaks), at_most=200)
        ckptkit.save({"w": torch.ones(1)}, saved / "tiny.pt")
        baseline = _peak_of_command("export", saved / "tiny.pt", saved / "tiny")
        largest = states.VOCABULARY * states.WIDTH * 4 / MIB
        for name, source in (("a torch file", path), ("a run", saved / MANAGER)):
            extra = _peak_of_command("export", source, saved / name, "--dtype=bfloat16") - baseline
            results.target(
                f"MiB to export {name}, beyond its largest tensor's {largest:.0f}", extra - largest, at_most=256
            )
