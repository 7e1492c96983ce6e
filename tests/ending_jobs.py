"""Scripts that end in various ways, each in a process group of its own. One import of torch serves them all.

Arguments: a directory, and a JSON list of cases. Each case is a function of this module and its arguments.
It prints a JSON list with each case's exit status, and whether anything of its group was left running.
"""

import atexit
import faulthandler
import json
import multiprocessing
import os
import resource
import signal
import sys
import time
from contextlib import suppress

# An exit handler that is older than ckptkit's, and so runs later.
atexit.register(lambda: os.path.exists("stdout") and print("older handler"))

import psutil  # noqa: E402
import torch  # noqa: E402
from torch.utils.data import DataLoader  # noqa: E402

import ckptkit  # noqa: E402

kept = []


def limit_files(size):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, -1))


def record_endings():
    from ckptkit.engine.copies import Copies

    Copies.record_ending = lambda _, state, error=None: print("recorded", state, error)


def failed_save(then):
    """The last background save fails for real, and `then` is the rest of the script."""
    record_endings()
    kept.append(open("log", "w"))  # noqa: SIM115
    kept[0].write("never closed")
    state, manager = {"model": torch.zeros(100_000)}, ckptkit.CheckpointManager("run")
    limit_files(100_000)
    for step in manager.steps(state, 9, every=1):
        if step == 2:
            break
    limit_files(-1)
    exec(then)


def in_child(method):
    child = multiprocessing.get_context(method).Process(target=failed_save, args=("",))
    child.start()
    child.join()
    sys.exit(child.exitcode)


def failed_last_hook():
    from ckptkit.ranks import exit_hooks

    exit_hooks.finish_last(lambda: 1 / 0)
    exit_hooks.finish_last(lambda: print("next hook"))


def left_loop(how):
    record_endings()
    for _ in ckptkit.CheckpointManager("run").steps({}, 9):
        exec(how)
        break


def ignore_sigterm(worker):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def group_signal(name, kind, options):
    """The whole group gets a signal in step 3, and another batch is needed after it."""
    new_loader = DataLoader
    if kind == "stateful":
        from torchdata.stateful_dataloader import StatefulDataLoader as new_loader
    options["worker_init_fn"] = globals().get(options.get("worker_init_fn"))
    loader = new_loader(torch.arange(99), num_workers=1, prefetch_factor=1, **options)
    loader = ckptkit.ResumableLoader(loader) if kind == "resumable" else loader
    kept.append(batches := iter(loader))
    state = {"seen": []} | ({} if kind == "plain" else {"data": loader})
    for step in ckptkit.CheckpointManager("run").steps(state, 9):
        state["seen"].append(next(batches).item())
        if step == 3:
            os.killpg(0, getattr(signal, name))
            state["seen"] += [next(batches).item() for _ in range(3)]


def worker_without_a_loop():
    batches = iter(DataLoader(range(99), num_workers=1))
    next(batches)
    (worker,) = multiprocessing.active_children()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.kill(worker.pid, signal.SIGTERM)
    worker.join(60)
    sys.exit(-worker.exitcode)


def stack_dumps():
    faulthandler.register(signal.SIGUSR2)
    for step in ckptkit.CheckpointManager("run").steps({}, 5):
        if step == 3:
            signal.raise_signal(signal.SIGUSR2)


def _group_is_running(leader):
    for process in psutil.process_iter():
        with suppress(psutil.Error, ProcessLookupError):
            if os.getpgid(process.pid) == leader and process.status() != psutil.STATUS_ZOMBIE:
                return True
    return False


def _await(child):
    status, end = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), time.monotonic() + 20
    while (is_running := _group_is_running(child)) and time.monotonic() < end:
        time.sleep(0.05)
    if is_running:
        os.killpg(child, signal.SIGKILL)
    return status, is_running


if __name__ == "__main__":
    outcomes, cases = [], json.loads(sys.argv[2])
    if all(function != "group_signal" for function, *_ in cases):  # those start workers with `import ckptkit` alone
        import ckptkit.manager
    for number, (function, *arguments) in enumerate(cases):
        if child := os.fork():
            outcomes.append(_await(child))
            continue
        os.setsid()
        signal.alarm(100)
        os.mkdir(folder := f"{sys.argv[1]}/{number}")
        os.chdir(folder)
        for descriptor, name in ((1, "stdout"), (2, "stderr")):
            os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT), descriptor)
        globals()[function](*arguments)
        break
    else:
        print(json.dumps(outcomes), flush=True)
        os._exit(0)
