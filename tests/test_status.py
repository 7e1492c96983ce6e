"""`ckptkit status`, the requeue script that asks it, and the figures on the log's records."""

import json
import logging
import os
import signal
import subprocess
import sys
from contextlib import suppress
from datetime import datetime, timedelta, timezone

import pytest

from ckptkit import CheckpointManager, CheckpointWarning, Preempted
from ckptkit.run import status as run_status
from ckptkit.run.directory import Run
from ckptkit.storage import lock_probe
from tests import file_systems
from tests.support import ROOT, command, marked, run_python, start_python, tree_of, with_nan
from tests.test_docs import CHARTS, EVALUATOR, FOLLOWED_JOB, SNIPPETS, run_snippets


def train(manager, total, body=lambda step: None):
    with manager:
        for step in manager.steps(marked(0), total, every=1, background=False):
            body(step)


def runs_at(path, *more, options=None, expected=0):
    flags = [
        f"-o{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in (options or {}).items()
    ]
    status, output, errors = command("status", path, "--json", *flags, *more)
    assert status == expected, errors
    return json.loads(output)["runs"]


def brief(path, **options):
    (run,) = runs_at(path, **options)
    return run["state"], run["step"], run["mirror_step"]


def notice_at(last):
    return lambda step: step == last and signal.raise_signal(signal.SIGTERM)


@pytest.fixture
def in_three_hours(monkeypatch):
    class Later(datetime):
        @classmethod
        def now(cls, zone=None):
            return datetime.now(zone) + timedelta(hours=3)

    return lambda: monkeypatch.setattr(run_status, "datetime", Later)


def test_each_state_of_a_job(place):
    seen = []
    with pytest.raises(Preempted):
        train(place.manager(), 9, notice_at(2))
    seen.append(brief(place / "run", options=place.options))
    with pytest.raises(ZeroDivisionError):
        train(place.manager(), 9, lambda step: seen.append(brief(place / "run", options=place.options)) or 1 / 0)
    (failed,) = runs_at(place / "run", options=place.options)
    assert (failed["state"], failed["error"]) == ("failed", "ZeroDivisionError: division by zero")
    train(place.manager(), 3)
    seen.append(brief(place.root, options=place.options))
    assert seen == [
        ("preempted", 2, None),
        ("running" if place.is_local else "unknown", 2, None),
        ("finished", 3, None),
    ]
    assert datetime.fromisoformat(failed["since"]) < datetime.now(timezone.utc)


@pytest.mark.slow
def test_a_killed_job_has_died_and_its_mirror_cannot_tell(tmp_path, run, monkeypatch):
    code = """
        import sys, ckptkit
        for step in ckptkit.CheckpointManager(sys.argv[1], mirror=sys.argv[2]).steps({"x": 0}, 9, every=1):
            step == 2 and input("in step 2\\n")
    """
    with CheckpointManager(tmp_path / "far") as earlier:  # so the mirror has a lock's file
        earlier.save(0, {"x": 0})
    with start_python(code, run, tmp_path / "far") as job:
        job.stdout.readline()
        assert brief(run)[0] == "running"
        job.kill()
    assert (brief(run)[0], brief(tmp_path / "far")[0]) == ("died", "unknown")
    file_systems.without_locks(monkeypatch)
    assert brief(run)[0] == "unknown"


def test_a_run_of_plain_saves_is_running_while_it_is_locked(run):
    with CheckpointManager(run) as manager:
        manager.save(1, marked(1))
        assert brief(run) == ("running", 1, None)
    assert brief(run) == ("unknown", 1, None)


def test_a_job_that_starts_while_status_looks_is_not_refused(run, monkeypatch):
    import fcntl

    train(CheckpointManager(run), 1)
    with open(run / ".lock", "ab+") as probe:
        fcntl.flock(probe, fcntl.LOCK_SH)
        monkeypatch.setattr(lock_probe.time, "sleep", lambda _: probe.close())
        assert CheckpointManager(run).save(2, marked(2)).step == 2 and probe.closed


def test_the_step_is_the_newest_good_one_and_few_manifests_are_read(run, manager, monkeypatch):
    state = marked(0)
    for step in range(1, 21):
        manager.save(step, state)
    with pytest.warns(CheckpointWarning, match="NaN"):
        manager.save(21, with_nan(21))
    looks, inspect = [], Run.inspect
    monkeypatch.setattr(Run, "inspect", lambda self, slot: looks.append(slot.step) or inspect(self, slot))
    assert brief(run)[1] == 20 and looks == [21, 20]
    manager.restore(state, 5)
    manager.save(6, state)
    assert brief(run)[1] == 6


def test_it_finds_the_runs_below_changes_nothing_and_needs_no_torch(tmp_path):
    for name in ("a", "a/nested", "sweep/b"):
        train(CheckpointManager(tmp_path / name), 1)
    (tmp_path / "sweep/loop").symlink_to(tmp_path)
    before = tree_of(tmp_path / "a")
    code = """
        import sys
        from ckptkit.cli import main
        main(["status", sys.argv[1]], standalone_mode=False)
        assert "torch" not in sys.modules
    """
    lines = [line.split()[:3] for line in run_python(code, tmp_path).splitlines()[1:]]
    assert lines == [[str(tmp_path / name), "finished", "1"] for name in ("a", "a/nested", "sweep/b")]
    assert tree_of(tmp_path / "a") == before


def test_bad_input_exits_with_2_and_hides_no_other_run(tmp_path, run):
    train(CheckpointManager(run), 1)
    status, output, errors = command("status", tmp_path / "nothing", run)
    assert status == 2 and "finished" in output and "no ckptkit run in or below" in errors
    assert command("status", run, "--max-age", "2")[0] == command("status", tmp_path / "nothing")[0] == 2
    notes = json.loads((run / ".run.json").read_text())
    (run / ".run.json").write_text(json.dumps(notes | {"job": {"state": "running", "since": 5}}))
    status, output, errors = command("status", run)
    assert status == 0 and "unknown" in output and "is damaged" in errors


def test_max_age_spares_a_finished_run(tmp_path, in_three_hours):
    train(CheckpointManager(tmp_path / "done"), 1)
    with pytest.raises(Preempted):
        train(CheckpointManager(tmp_path / "stuck"), 9, notice_at(1))
    assert [each["overdue"] for each in runs_at(tmp_path, "--max-age", "2h")] == [[], []]
    in_three_hours()
    assert [each["overdue"] for each in runs_at(tmp_path, "--max-age", "2h", expected=1)] == [[], ["run"]]
    assert command("status", tmp_path, "--max-age", "3.5h")[0] == 0


def test_a_mirror_that_has_stopped_shows_until_the_run_does_without(tmp_path, run):
    far = tmp_path / "mount/far"
    with pytest.raises(Preempted):
        train(CheckpointManager(run, mirror=far), 9, notice_at(1))
    assert (brief(run), brief(far)) == (("preempted", 1, 1), ("preempted", 1, None))
    notes = json.loads((run / ".run.json").read_text())
    notes["mirror"]["created"] = "2001-01-01T00:00:00+00:00"
    (run / ".run.json").write_text(json.dumps(notes))
    far.parent.rename(tmp_path / "away")
    far.parent.write_text("")
    with pytest.raises(OSError), CheckpointManager(run, mirror=far) as manager:
        manager.save(2, marked(2))
    (found,) = runs_at(run, "--max-age", "1h", expected=1)
    assert (found["step"], found["mirror_step"], found["overdue"]) == (2, 1, ["mirror"])
    assert "NotADirectoryError" in found["mirror_error"] and f"ckptkit status {far}" in command("status", run)[1]
    train(CheckpointManager(run), 3)
    assert runs_at(run)[0]["mirror"] is None


def test_the_logs_records_carry_their_figures(tmp_path, run, caplog):
    caplog.set_level(logging.INFO, "ckptkit")
    with CheckpointManager(run, mirror=tmp_path / "far") as manager:
        size = manager.save(7, marked(7)).size
    manager.restore(marked(0))
    records = {each.event: each for each in caplog.records if hasattr(each, "event")}
    assert {event: (each.step, each.bytes) for event, each in records.items()} == dict.fromkeys(
        ("saved", "mirrored", "restored"), (7, size)
    )
    assert 0 < records["saved"].stall <= records["saved"].seconds and records["mirrored"].lag == 0
    assert records["restored"].seconds > 0 and records["mirrored"].seconds > 0


def submit(tmp_path, *arguments, **variables):
    """Runs the requeue script with stand-ins for Slurm, and gives its exit status and what it asked of scontrol."""
    (folder := tmp_path / "bin").mkdir(exist_ok=True)
    for name, line in (("srun", 'exec "$@" >&2'), ("scontrol", 'echo "$@"')):
        (folder / name).write_text(f"#!/bin/sh\n{line}\n")
        (folder / name).chmod(0o755)
    path = os.pathsep.join([str(folder), os.path.dirname(sys.executable), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "SLURM_JOB_ID": "7", **variables}
    line = ["bash", "examples/requeue.sbatch", *map(str, arguments)]
    job = subprocess.run(line, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True, timeout=200)
    return job.returncode, job.stdout


@pytest.mark.slow
def test_the_slurm_script_requeues_its_own_task_after_its_own_preemption_alone(tmp_path, run):
    def becoming(name, stop):
        """A command that puts a prepared run in place, and exits as torchrun would."""
        with pytest.raises((Preempted, ZeroDivisionError)):
            stop(CheckpointManager(tmp_path / "prepared"))
        subprocess.run(["cp", "-r", tmp_path / "prepared", tmp_path / name], check=True)
        return "sh", "-c", f'rm -rf "$0"; cp -r {tmp_path / name} "$0"; exit 1'

    first = becoming("first", lambda manager: train(manager, 9, notice_at(1)))
    too_late = becoming("late", lambda manager: list(manager.steps(marked(0), 9, until=datetime(2001, 1, 1))))
    crash = becoming("crash", lambda manager: train(manager, 9, lambda step: 1 / (3 - step)))
    array = {"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "0"}
    assert submit(tmp_path, run, *first, **array) == (1, "requeue 7_0\n")
    for job in (["false"], too_late, crash):
        assert submit(tmp_path, run, *job, **array) == (1, "")


@pytest.mark.slow
def test_the_slurm_script_under_torchrun(tmp_path, run):
    (script := tmp_path / "train.py").write_text(
        "import os, signal, sys, time, ckptkit\n"
        "for step in ckptkit.CheckpointManager(sys.argv[1]).steps({'x': 0}, 2000):\n"
        "    if step == 2:\n"
        "        os.kill(os.getppid(), signal.SIGTERM)\n"
        "    time.sleep(0.05)\n"
    )
    launcher = "python", "-m", "torch.distributed.run", "--nnodes=1", "--rdzv-backend=c10d", "--local-addr=127.0.0.1"
    assert submit(tmp_path, run, *launcher, "--rdzv-endpoint=127.0.0.1:0", script) == (1, "requeue 7\n")
    assert brief(run)[0] == "preempted"


def test_the_manuals_evaluator_gives_the_best(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(SNIPPETS, "runs.md", [FOLLOWED_JOB, EVALUATOR])
    run_snippets("runs.md")
    assert CheckpointManager("runs/gpt").best("val_loss", "min").metrics == {"val_loss": 0.5}


@pytest.mark.slow
def test_the_manuals_recipe_for_tensorboard(tmp_path, run, monkeypatch, caplog):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.WARNING, "ckptkit")  # so that the level is put back
    monkeypatch.setattr(logging.getLogger("ckptkit"), "handlers", [])
    exec(CHARTS, names := {})
    size = CheckpointManager(run).save(7, marked(7)).size
    names["board"].close()
    (point,) = events.EventAccumulator("boards/gpt").Reload().Scalars("checkpoints/saved_bytes")
    assert (point.step, point.value) == (7, size)


@pytest.mark.parametrize("wrap", [iter, enumerate, lambda steps: (step for step in steps)])
@pytest.mark.parametrize(("how", "state"), [("raise", "failed"), ("break", "finished"), ("return", "finished")])
def test_an_error_that_the_script_catches_does_not_finish_the_run(run, capsys, wrap, how, state):
    def loop(manager):
        count = 0
        for _ in wrap(manager.steps(marked(0), 9, every=2)):
            if (count := count + 1) < 4:
                continue
            if how == "break":
                break
            return how == "return" or int("not a number")
        return None

    with CheckpointManager(run) as manager, suppress(ValueError):
        loop(manager)
    assert json.loads(command("status", run, "--json")[1])["runs"][0]["state"] == state
    assert ("in place of break" in capsys.readouterr().err) == (how != "raise")
