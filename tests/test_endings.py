"""How a process ends: its exit status, notices to its whole group, its own handlers, a dead rank and Ctrl-C."""

import faulthandler
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from ckptkit import CheckpointManager, Last, Preempted, RankError
from ckptkit.engine.saving.background import Background
from ckptkit.storage.files import FileWriter
from tests.ranks import on_ranks
from tests.support import ROOT, marked, steps_of
from tests.test_steps import count


def run_cases(folder, cases):
    """The outcome of each case of `ending_jobs.py`. None may leave a process behind."""
    line = [sys.executable, ROOT / "tests/ending_jobs.py", folder, json.dumps(cases)]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    ends = json.loads(subprocess.run(line, stdout=subprocess.PIPE, check=True, env=environment).stdout)
    outcomes = []
    for number, (status, is_running) in enumerate(ends):
        own = folder / str(number)
        out, err = ((own / name).read_text() for name in ("stdout", "stderr"))
        assert not is_running, cases[number]
        outcomes.append(
            SimpleNamespace(status=status, folder=own, out=out, err=err, run=CheckpointManager(own / "run"))
        )
    return outcomes


AFTER_A_FAILED_SAVE = {
    "": 1,
    "sys.exit()": 1,
    "raise SystemExit(3)": 3,
    "with suppress(OSError): manager.wait()": 0,
    "ckptkit.CheckpointManager('run').save(2, state)": 0,
    "ckptkit.CheckpointManager('another run').save(2, state)": 1,
}


@pytest.mark.slow
def test_a_failure_that_nobody_collected_turns_a_status_of_0_into_1(tmp_path):
    cases = [*(["failed_save", then] for then in AFTER_A_FAILED_SAVE), ["in_child", "fork"], ["failed_last_hook"]]
    *scripts, child, hook = run_cases(tmp_path, cases)
    assert [each.status for each in scripts] == list(AFTER_A_FAILED_SAVE.values())
    for each in scripts:
        assert ("the background save of step 1" in each.err) == (each.status != 0)
        assert each.out.count("recorded running") == each.out.count("older handler") == 1
        assert (each.folder / "log").read_text() == "never closed"
    assert "recorded failed [Errno 27]" in scripts[0].out
    assert child.status == hook.status == 1 and "next hook" in hook.out and "ZeroDivisionError" in hook.err


@pytest.mark.slow
def test_a_loop_that_was_left_is_recorded_as_the_process_exits(tmp_path):
    outcomes = run_cases(tmp_path, [["left_loop", how] for how in ("pass", "1 / 0", "sys.exit(5)")])
    assert [(each.status, each.out.splitlines()[1]) for each in outcomes] == [
        (0, "recorded finished None"),
        (1, "recorded failed division by zero"),
        (5, "recorded failed the process left its loop, and exited with status 5"),
    ]


QUICK_LOADERS = [
    ["SIGTERM", "plain", {}],
    ["SIGTERM", "stateful", {"persistent_workers": True}],
]
OTHER_LOADERS = [
    *([name, "plain", {"persistent_workers": True}] for name in ("SIGUSR1", "SIGUSR2", "SIGINT", "SIGHUP")),
    *(["SIGTERM", "plain", {"multiprocessing_context": method}] for method in ("spawn", "forkserver")),
    ["SIGTERM", "stateful", {"worker_init_fn": "ignore_sigterm"}],
    ["SIGUSR2", "resumable", {}],
]


@pytest.mark.parametrize("cases", [QUICK_LOADERS, pytest.param(OTHER_LOADERS, marks=pytest.mark.slow)])
def test_a_notice_to_the_whole_group_saves_with_any_loader(tmp_path, cases):
    for case, outcome in zip(cases, run_cases(tmp_path, [["group_signal", *each] for each in cases]), strict=True):
        assert outcome.status == 128 + getattr(signal, case[0]) and "Traceback" not in outcome.err, (case, outcome.err)
        assert outcome.run.load(3)["seen"] == [0, 1, 2, 3, 4, 5]


@pytest.mark.slow
def test_signals_that_are_no_notice_do_what_they_did(tmp_path):
    worker, dumps = run_cases(tmp_path, [["worker_without_a_loop"], ["stack_dumps"]])
    assert worker.status == signal.SIGTERM
    assert (dumps.status, steps_of(dumps.run)) == (0, [5]) and "in stack_dumps" in dumps.err


@pytest.fixture
def handle():
    earlier = {}
    yield lambda number, handler: earlier.setdefault(number, signal.signal(number, handler))
    for number, handler in earlier.items():
        signal.signal(number, handler)


def test_training_goes_on_when_a_handler_of_sigusr2_returns(manager, handle):
    heard = []
    handle(signal.SIGUSR2, lambda *_: heard.append(steps_of(manager)))
    count(manager, 9, lambda step: step in (3, 9) and signal.raise_signal(signal.SIGUSR2))
    assert heard == [[3], [3, 9]]
    handle(signal.SIGUSR2, signal.SIG_IGN)
    assert count(manager, 12, lambda step: signal.raise_signal(signal.SIGUSR2), every=99) and steps_of(manager) == [
        3,
        9,
        12,
    ]


@pytest.mark.parametrize("order", [(signal.SIGTERM, signal.SIGUSR2), (signal.SIGUSR2, signal.SIGTERM)])
def test_each_notice_reaches_its_handler_after_the_save_and_sigterm_still_stops(manager, handle, order):
    heard = []
    for number in order:
        handle(number, lambda number, frame: heard.append((number, steps_of(manager))))
    with pytest.raises(Preempted) as caught:
        count(manager, 9, lambda step: step == 3 and list(map(signal.raise_signal, order)))
    assert caught.value.code == 128 + signal.SIGTERM and heard == [(number, [3]) for number in order]


@pytest.mark.slow
def test_submitit_requeues_a_job_after_its_save(tmp_path):
    import submitit

    def train(run):
        state, first = {"count": 0}, None
        for step in CheckpointManager(run).steps(state, 9):
            first = first or step
            if step == 7:
                os.kill(os.getpid(), signal.SIGUSR2)  # as its controller does before the time limit
            state["count"] += 1
        return first, state["count"]

    class Task(submitit.helpers.Checkpointable):
        __call__ = staticmethod(train)

    executor = submitit.LocalExecutor(tmp_path / "logs")
    executor.update_parameters(timeout_min=3)
    assert executor.submit(Task(), tmp_path / "run").result() == (8, 9)


def outliving(rank, run, case):
    """Rank 1 dies, or is merely slow, while it writes step 2."""

    def stall(*arguments):
        if case != "slow":
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(12)
        FileWriter.write_block = write_block
        write_block(*arguments)

    write_block, state = FileWriter.write_block, {"mine": torch.full((9,), rank)}
    try:
        for step in (manager := CheckpointManager(run)).steps(state, 99, every=2):
            if (rank, step) == (1, 2):
                FileWriter.write_block = stall
            if step == 3 and case == "step raises":
                while True:
                    dist.all_reduce(torch.ones(1))
            if step == 3:
                signal.raise_signal(signal.SIGTERM)
    except Preempted:
        return steps_of(manager)
    except RankError as error:
        return str(error)
    except RuntimeError:
        with pytest.raises(RankError) as caught:
            manager.wait()
        return str(caught.value)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["step raises", "notice", "slow"])
def test_a_job_that_is_ending_gives_up_a_dead_rank_long_before_its_timeout_but_not_a_slow_one(run, case):
    survivor, _ = on_ranks(2, outliving, run, case)
    assert survivor == [2, 4] if case == "slow" else survivor.startswith("rank 1: gave no sign of life")


def interrupt_at(wanted, seen, files):
    """A profiler that raises at one of the places in these files where Python can run a signal's handler."""

    def profile(frame, event, argument):
        caller = frame.f_back
        if event in ("call", "c_return") and files.search(frame.f_code.co_filename):
            seen.add((event, frame.f_code, frame.f_lasti, caller.f_code, caller.f_lasti))
            if len(seen) > wanted:
                sys.setprofile(None)
                raise KeyboardInterrupt

    return profile


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # one that strikes in a finalizer
@pytest.mark.parametrize("has_memory", [True, False])
def test_ctrl_c_at_any_call_site_of_save_async_leaves_the_manager_working(make_place, monkeypatch, tally, has_memory):
    files = re.compile(r"ckptkit/|threading|contextlib|futures" if has_memory else r"background|locks\.py|futures")
    if not has_memory:  # the save runs in the calling thread
        monkeypatch.setattr("ckptkit.engine.tensors.staging.Staging.copy", lambda *_: None)
        monkeypatch.setattr("ckptkit.engine.saving.saver.warn", bool)
    manager, state, errors = CheckpointManager(make_place("memory").root, keep=Last(1)), marked(0), []
    manager.save_async(0, state).result()
    for site in itertools.count():
        faulthandler.dump_traceback_later(60, exit=True, file=sys.__stderr__)
        seen, loaded, state["mark"] = set(), [], site
        manager.wait()
        try:
            sys.setprofile(interrupt_at(site, seen, files))
            manager.save_async(2 * site + 1, state).result()
        except BaseException as error:
            errors.append(error)  # as a notebook keeps it, with its frames
        finally:
            sys.setprofile(None)
        future = manager.save_async(2 * site + 2, state)
        future.add_done_callback(lambda _, loaded=loaded: loaded.append(manager.load()["mark"]))
        manager.wait()
        assert loaded == [site] and future.result().step == 2 * site + 2
        if len(seen) <= site:
            break
    faulthandler.cancel_dump_traceback_later()
    manager.close()
    tally("interrupted calls of save_async", site)
    assert sum(isinstance(each, KeyboardInterrupt) for each in errors) > 30


def interrupted_alone(rank, run, victim):
    """Ctrl-C reaches one rank just before its save's thread starts."""

    def profile(frame, event, argument):
        if event == "call" and frame.f_code is Background.start.__code__:
            raise KeyboardInterrupt

    manager = CheckpointManager(run)
    sys.setprofile(profile if rank == victim else None)
    with pytest.raises(KeyboardInterrupt if rank == victim else RankError):
        manager.save_async(1, marked(1)).result()
    dist.barrier()
    manager.save(2, marked(2))
    return steps_of(manager)


@pytest.mark.parametrize("victim", [0, 1])
def test_ctrl_c_on_one_rank_fails_that_save_on_the_others_at_once(run, victim):
    assert on_ranks(2, interrupted_alone, run, victim) == [[2], [2]]
