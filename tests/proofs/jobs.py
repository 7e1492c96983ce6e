"""One job on one machine, in a process of its own, which can be cut off, killed or held at any storage call."""

import errno
import itertools
import multiprocessing
import os
import threading
import warnings
from dataclasses import dataclass, field

import ckptkit
from tests.support import marked, overwritten, with_nan

STORAGE_CALLS = ["create", "create_exclusive", "entries", "names", "open", "remove", "rename"]
MOST_COMMITS = 150
SECONDS_TO_END = 120


@dataclass
class Job:
    machine: str
    saves: list = field(default_factory=list)
    """For each: how many steps it goes on, its mark, its kind and its loss. With none, the job only starts."""
    keep: object = "left out"
    mirror_keep: object = "a bare path"
    goes_back_to: str | None = None
    has_steps_left: bool = True
    pins: bool = False
    fault: str | None = None
    """ "outage", "kill" or "hold"."""
    fault_at: object = 0
    """After the restore: the number of a storage call, or the end of the path that is about to be written."""


class RunningJob:
    """`events` are what the job has reported: (what, value)."""

    def __init__(self, job, place):
        self.job, self.events = job, []
        self._pipe, other_end = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("fork").Process(target=_main, args=(job, place, other_end))
        self._process.start()
        other_end.close()

    def run(self):
        """Let it go on until it is held, which gives True, or until it ends."""
        if self.reported("held"):
            self._pipe.send("go on")
        while self._pipe.poll(SECONDS_TO_END):
            try:
                self.events.append(self._pipe.recv())
            except EOFError:
                self._process.join()
                return False
            if self.events[-1][0] == "held":
                return True
        self.kill()
        raise AssertionError("the mirror never comes to rest: the job hangs")

    def kill(self):
        self._process.kill()
        self._process.join()

    def reported(self, what):
        return [value for kind, value in self.events if kind == what]


def _main(job, place, pipe):
    warnings.showwarning = lambda message, *_: pipe.send(("warned", str(message)))
    warnings.simplefilter("always", ckptkit.CheckpointWarning)
    mirror = place / "mirror"
    if job.mirror_keep != "a bare path":
        mirror = ckptkit.Mirror(mirror, keep=job.mirror_keep)
    manager = place.manager(job.machine, mirror=mirror, **({} if job.keep == "left out" else {"keep": job.keep}))
    try:
        restored = manager.restore(state := marked(0), job.goes_back_to)
        pipe.send(("restored", state["mark"]))
        _inject(job, place, pipe)
        step = restored.step if restored else 0
        if not job.saves:
            next(manager.steps(state, step + job.has_steps_left), None)
        for advance, mark, kind, loss in job.saves:
            step += advance
            pipe.send(("saving", (mark, step)))
            overwritten(state, (with_nan if kind == "nan" else marked)(mark))
            manager.save(step, state, metrics={"mark": mark, "loss": loss}, weights_only=kind == "weights")
            pipe.send(("saved", mark))
        if job.pins:
            manager.pin(step)
        manager.close()
        pipe.send(("closed", None))
    except Exception as error:
        pipe.send(("raised", (type(error).__name__, str(error))))
    os._exit(0)


def _inject(job, place, pipe):
    calls, commits, turn, has_struck = itertools.count(), itertools.count(), threading.RLock(), []

    def before(name, path):
        with turn:  # so that a job that is held stands still in all its threads
            if name == "create" and path.endswith("manifest.json") and next(commits) > MOST_COMMITS:
                pipe.send(("raised", ("AssertionError", "the mirror never comes to rest")))
                os._exit(0)
            is_now = next(calls) == job.fault_at or (name == "create" and path.endswith(str(job.fault_at)))
            if is_now and not has_struck:
                has_struck.append(True)
                if job.fault == "kill":
                    os._exit(0)
                if job.fault == "hold":
                    pipe.send(("held", None))
                    pipe.recv()
        if job.fault == "outage" and has_struck and path.startswith(place / "mirror"):
            raise OSError(errno.EIO, "outage", path)

    def wrap(name, real):
        def call(storage, path, *arguments, **options):
            before(name, path)
            return real(storage, path, *arguments, **options)

        return call

    for name in STORAGE_CALLS:
        setattr(type(place.storage), name, wrap(name, getattr(type(place.storage), name)))
