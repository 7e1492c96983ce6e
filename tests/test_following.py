"""`follow` and `add_metrics`, on each backend and across a mirror."""

import errno
import json
import math
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch

import ckptkit
from ckptkit import Best, CheckpointManager, CheckpointWarning, Last, Mirror, NoCheckpointError
from ckptkit.run import pruning
from ckptkit.storage.local import LocalStorage
from tests import file_systems, trainer_jobs
from tests.fixtures import DIRECTORY
from tests.support import assert_same, command, damage, flip_bit, marked, start_python, steps_of, with_nan

BEST = [Last(1), Best("loss", "min")]


def save(manager, *steps, **options):
    return [manager.save(step, marked(step), **options) for step in steps]


def train(manager, total, body=lambda step: None):
    state = marked(0)
    with manager:
        for step in manager.steps(state, total, every=1, background=False):
            body(step)


def drain(manager, name="eval", best=None):
    """The steps that a follower gets without waiting. With `best`, it gives each its distance from that step."""
    seen = []
    try:
        for checkpoint in manager.follow(name, timeout=0):
            seen.append(checkpoint.step)
            if best is not None:
                manager.add_metrics(checkpoint, {"loss": abs(checkpoint.step - best)})
    except TimeoutError:
        return seen
    return [*seen, "finished"]


def metric_files(checkpoint):
    return sorted(Path(checkpoint.path).glob(".metrics-*"))


def test_a_follower_that_starts_first_misses_nothing_and_ends_with_the_run(place):
    checkpoints = place.manager().follow("eval")
    train(place.manager(keep=Last(1)), 4)
    assert [(each.step, each.weights_only) for each in checkpoints] == [(step, False) for step in (1, 2, 3, 4)]
    assert drain(place.manager()) == ["finished"]
    train(place.manager(keep=Last(1)), 5)
    assert steps_of(place.manager()) == [5] and drain(place.manager()) == [5, "finished"]


def test_a_follower_waits_for_the_next_checkpoint_until_its_timeout(run, monkeypatch):
    writer, pauses = CheckpointManager(run), []
    checkpoints = CheckpointManager(run).follow(timeout=0.2)
    with monkeypatch.context() as patch:
        patch.setattr(time, "sleep", lambda seconds: pauses.append(seconds) or save(writer, 1))
        assert next(checkpoints).step == 1 and len(pauses) == 1
    with pytest.raises(TimeoutError, match=r"no new checkpoint for 0\.2 s"):
        next(checkpoints)


def test_the_record_of_a_removed_run_does_not_end_the_follower_of_the_next(run):
    train(CheckpointManager(run), 1)
    shutil.rmtree(CheckpointManager(run).checkpoints()[0].path)
    assert drain(CheckpointManager(run)) == []


def test_each_name_goes_on_where_it_was_and_repeats_an_unfinished_body(place):
    save(place.manager(), 1, 2, 3)
    for checkpoint in place.manager().follow("a"):
        if checkpoint.step == 2:
            break
    assert [drain(place.manager(), name) for name in "baab"] == [[1, 2, 3], [2, 3], [], []]


def test_a_follower_goes_on_after_a_roll_back(run):
    writer, state = CheckpointManager(run), marked(0)
    save(writer, 1, 2, 3)
    assert drain(CheckpointManager(run)) == [1, 2, 3]
    writer.restore(state, 1)
    writer.save(2, state), writer.save(3, state)
    assert drain(CheckpointManager(run)) == [2, 3]


def test_nan_and_damage_are_passed_over_and_weights_alone_are_not(run, manager):
    with pytest.warns(CheckpointWarning, match="NaN"):
        manager.save(1, with_nan(1))
    damage(*save(manager, 2))
    save(manager, 3, weights_only=True), save(manager, 4)
    with pytest.warns(CheckpointWarning, match="00002 is damaged"):
        assert drain(CheckpointManager(run)) == [3, 4]


def test_damage_that_failed_a_body_does_not_stop_the_follower_for_good(run, manager):
    damage(save(manager, 1, 2)[0], "state.safetensors")
    with pytest.raises(ckptkit.CorruptCheckpointError):
        manager.load(next(manager.follow("eval")))
    Path(run, "step-00000001/.damaged").unlink(missing_ok=True)
    with pytest.warns(CheckpointWarning, match="damaged"):
        assert drain(CheckpointManager(run)) == [2]


def test_a_dead_followers_hold_is_bounded_shows_and_lapses(run, monkeypatch):
    writer = CheckpointManager(run, keep=[Last(1), Last(20, weights_only=True)])
    save(writer, 1)
    assert next(CheckpointManager(run).follow("eval")).step == 1
    writer.pin(*save(writer, 2))
    save(writer, *range(3, 16))

    def whole():
        return [each.step for each in writer.checkpoints() if not each.weights_only]

    assert whole() == [1, 2, *range(6, 16)]
    (follower,) = json.loads(command("status", run, "--json")[1])["runs"][0]["followers"]
    assert (follower["name"], follower["held_steps"]) == ("eval", [1, *range(6, 16)])
    assert "'eval' holds 11" in command("status", run)[1]
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now + 24 * 3600 + 60)
    save(writer, 16)
    assert whole() == [2, 16] and "eval" not in command("status", run)[1]


def test_the_prune_command_respects_a_hold(run):
    with CheckpointManager(run) as writer:
        save(writer, 1, 2, 3)
    checkpoints = writer.follow()
    next(checkpoints), next(checkpoints)
    status, output, _ = command("prune", run, "--last", 1, "--yes")
    assert status == 0 and "a follower is reading it" in output and steps_of(writer) == [2, 3]


@pytest.mark.parametrize("late", ["follower", "score"])
def test_what_comes_after_the_pruner_has_decided_still_counts(run, monkeypatch, late):
    writer, outsider, remove, came = CheckpointManager(run, keep=BEST), CheckpointManager(run), pruning.remove, []

    def remove_later(*arguments, **options):
        came.append(next(outsider.follow()) if late == "follower" else outsider.add_metrics(1, {"loss": 0}))
        return remove(*arguments, **options)

    monkeypatch.setattr(pruning, "remove", remove_later)
    save(writer, 1, 2)
    assert len(came) == 1 and steps_of(writer) == [1, 2]


def test_a_hold_gives_way_when_a_save_needs_room_and_the_one_in_hand_goes_last(run, monkeypatch):
    writer = CheckpointManager(run, keep=Last(1))
    save(writer, 1)
    next(CheckpointManager(run).follow())
    save(writer, 2, 3)
    room = 3
    monkeypatch.setattr(LocalStorage, "free_space", lambda *_, **__: (len(list(run.glob("step-*"))) < room) << 30)
    with pytest.warns(CheckpointWarning, match="00002 was given up to make room, so a follower will miss it"):
        save(writer, 4)
    assert steps_of(writer) == [1, 3, 4]
    room = 2
    with pytest.warns(CheckpointWarning, match="given up to make room") as warnings:
        save(writer, 5)
    assert "reading it may fail" in str(warnings[-1].message) and steps_of(writer) == [4, 5]


def test_on_a_read_only_place_the_position_is_kept_in_memory(run, manager, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    save(manager, 1, 2)
    for method in ("make_dir", "create", "create_exclusive", "remove"):
        monkeypatch.setattr(LocalStorage, method, refuse)
    assert [drain(CheckpointManager(run)) for _ in range(2)] == [[1, 2], [1, 2]]


@pytest.mark.parametrize("limit", [file_systems.without_renames, file_systems.without_removals])
def test_on_a_mount_that_lacks_a_call(run, monkeypatch, limit):
    limit(monkeypatch)
    save(CheckpointManager(run, keep=None), 1, 2)
    reader = CheckpointManager(run)
    assert [drain(reader, best=2), drain(reader)] == [[1, 2], []] and reader.best("loss", "min").step == 2


def test_a_damaged_record_holds_the_newest_and_starts_again(run):
    writer = CheckpointManager(run, keep=Last(1))
    save(writer, 1)
    assert drain(CheckpointManager(run)) == [1]
    flip_bit(*run.glob(".followers/*.json"), -5)
    save(writer := CheckpointManager(run, keep=Last(1)), 2)
    with pytest.warns(CheckpointWarning, match="starts from the beginning"):
        assert drain(writer) == [1, 2]


def test_a_name_stays_text(tmp_path, run, manager):
    save(manager, 1)
    names = ["../../out", str(tmp_path / "out"), "a", "A", "\0\x1b[2J\n", "\udc80", "é" * 200]
    assert [drain(manager, name) for name in names] == [[1]] * len(names)
    assert list(tmp_path.iterdir()) == [run] and len(list(run.glob(".followers/*"))) == len(names)
    assert "\x1b" not in command("status", run)[1]
    for name, timeout, error in (("", 0, ValueError), (1, 0, TypeError), ("a", -1, ValueError), ("a", "1", ValueError)):
        with pytest.raises(error):
            manager.follow(name, timeout=timeout)


def test_a_poll_lists_once_and_reads_no_manifest(place, monkeypatch):
    save(place.manager(keep=None), *range(1, 6))
    checkpoints, calls, kind = place.manager().follow(), [], type(place.storage)
    assert [next(checkpoints).step for _ in range(5)] == [1, 2, 3, 4, 5]

    def count(method):
        real = getattr(kind, method)
        monkeypatch.setattr(kind, method, lambda self, path, **more: calls.append(path) or real(self, path, **more))

    def pause(seconds):
        if calls:
            raise InterruptedError
        for method in ("names", "entries", "open") if place.is_local else ("entries", "open"):
            count(method)

    monkeypatch.setattr("ckptkit.run.following.time.sleep", pause)
    with pytest.raises(InterruptedError):
        next(checkpoints)
    assert sorted(calls) == [place / "run", place / "run/.run.json"]


def test_a_checkpoint_that_was_pruned_under_its_reader_says_so(place):
    writer = place.manager(keep=Last(1))
    gone, _ = save(writer, 1, 2)
    with pytest.raises(NoCheckpointError, match="pruned"):
        ckptkit.load_weights(gone, storage_options=place.options)
    with pytest.raises(FileNotFoundError, match="pruned"):
        ckptkit.load_weights(gone.path, storage_options=place.options)
    for call in (writer.load, lambda each: writer.restore(marked(0), each), lambda each: writer.add_metrics(each, {})):
        with pytest.raises(NoCheckpointError, match="pruned"):
            call(gone)


def test_added_metrics_count_everywhere(place):
    writer, outsider = place.manager(keep=[Last(2), Best("loss", "min")]), place.manager()
    first, _ = save(writer, 1, 2, metrics={"loss": 5, "lr": 0.1})
    outsider.add_metrics(first, {"loss": torch.tensor(9.0), "odd": math.inf})
    outsider.add_metrics(2, {"loss": 7})
    outsider.add_metrics(2, {"loss": 1})
    assert outsider.checkpoints()[0].metrics == {"loss": 9, "lr": 0.1, "odd": math.inf}
    save(writer, 3, 4, 5)
    assert steps_of(outsider) == [2, 4, 5] and outsider.best("loss", "min").step == 2 and place.verify().ok
    assert len([name for name in place.names() if ".metrics-" in name]) == 4  # of step 2 alone, with their notices
    with pytest.raises(NoCheckpointError, match="no checkpoint of step 3"):
        outsider.add_metrics(3, {"loss": 0})
    with pytest.raises(TypeError, match="real numbers"):
        outsider.add_metrics(2, {"loss": "low"})


def test_the_commands_see_and_copy_added_metrics(tmp_path, run):
    with CheckpointManager(run, keep=[Last(3), Best("loss", "min")]) as writer:
        save(writer, 1, 2, 3)
    writer.add_metrics(1, {"loss": 2})
    assert command("copy", run, tmp_path / "copy")[0] == 0
    writer.add_metrics(2, {"loss": 1})
    assert command("copy", run, tmp_path / "copy")[0] == 0
    listed = json.loads(command("ls", tmp_path / "copy", "--json")[1])["checkpoints"]
    assert [(each["metrics"], each["marks"]) for each in listed[:2]] == [
        ({"loss": 2}, []),
        ({"loss": 1}, ["best loss"]),
    ]
    assert command("export", run, tmp_path / "best.safetensors", "--best")[0] == 0
    assert ckptkit.load_weights(tmp_path / "best.safetensors")["w"][0] == 2


def test_writers_of_metrics_lose_none(place):
    (checkpoint,) = save(place.manager(), 1)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: place.manager().add_metrics(checkpoint, {str(number): number}), range(12)))
    assert place.manager().checkpoints()[0].metrics == {str(number): number for number in range(12)}


def test_a_later_value_wins_although_its_clock_is_behind(manager, monkeypatch):
    save(manager, 1)
    manager.add_metrics(1, {"loss": 1})
    monkeypatch.setattr(time, "time_ns", lambda: 0)
    manager.add_metrics(1, {"loss": 2})
    assert manager.checkpoints()[0].metrics == {"loss": 2}


def test_metrics_survive_any_flipped_byte_and_a_torn_end(manager):
    (checkpoint,) = save(manager, 1)
    manager.add_metrics(1, {"loss": 1})
    (file,) = metric_files(checkpoint)
    data = file.read_bytes()
    for at in range(len(data)):
        file.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        assert manager.checkpoints()[0].metrics == {"loss": 1}
    file.write_bytes(data[:-9])
    assert manager.checkpoints()[0].metrics == {"loss": 1}


@pytest.mark.parametrize("remains", [b"", b'{"ckpt', None])
def test_a_lost_score_never_costs_the_best(run, remains):
    with CheckpointManager(run, keep=[Last(2), Best("loss", "min")]) as writer:
        best, _ = save(writer, 1, 2)
    drain(writer, best=1)
    (file,) = metric_files(best)
    file.unlink() if remains is None else file.write_bytes(remains)
    writer = CheckpointManager(run, keep=BEST)
    save(writer, 3)
    assert steps_of(writer) == [1, 2, 3] and ckptkit.verify(run).ok
    if remains is not None:
        with pytest.warns(CheckpointWarning, match="00001 is damaged, so it may be the best"):
            writer.best("loss", "min")
    writer.add_metrics(1, {"loss": 9})
    save(writer, 4)
    assert 1 not in steps_of(writer)


def test_metrics_that_another_save_left_in_the_folder_do_not_count(tmp_path, manager):
    other = CheckpointManager(tmp_path / "other")
    other.add_metrics(*save(other, 1), {"loss": 0})
    shutil.copy(*metric_files(other.checkpoints()[0]), save(manager, 1)[0].path)
    assert manager.checkpoints()[0].metrics == {}


def test_only_a_run_without_a_follower_warns_of_a_rule_that_matches_nothing(tmp_path):
    with pytest.warns(CheckpointWarning, match="matches no checkpoint"):
        save(CheckpointManager(tmp_path / "alone", keep=BEST), 1, metrics={"lr": 1})
    CheckpointManager(tmp_path / "followed").follow()
    save(CheckpointManager(tmp_path / "followed", keep=BEST), 1, metrics={"lr": 1})


@pytest.mark.parametrize("last_look", [5, 2], ids=["in time", "after training"])
@pytest.mark.parametrize("follows", ["directory", "mirror", "both"])
def test_a_followers_best_stays_in_both_places(place, run, follows, last_look):
    mirror = Mirror(place / "far", storage_options=place.options)
    near, far, both = CheckpointManager(run), place.manager("far"), CheckpointManager(run, mirror=mirror)
    follower, seen = {"directory": near, "mirror": far, "both": both}[follows], []
    drain(follower)
    for step in range(1, 8):
        with CheckpointManager(run, keep=BEST, mirror=mirror) as writer:
            writer.restore(state := marked(0))
            writer.save(step, state)
        seen += drain(follower, best=3) if step <= last_look else []
    assert seen + drain(follower, best=3) == list(range(1, 8)) and both.best("loss", "min").step == 3
    for manager in (near, far):
        assert steps_of(manager) == ([3, 6, 7] if last_look == 5 else [2, 3, 4, 5, 6, 7])
    train(CheckpointManager(run, keep=BEST, mirror=mirror), 7 if follows != "both" else 0)
    assert near.best("loss", "min").step == far.best("loss", "min").step == 3


def test_a_score_reaches_the_place_that_has_the_rule_before_the_other_prunes(tmp_path, run):
    far, follower = tmp_path / "far", CheckpointManager(run)
    drain(follower)
    train(CheckpointManager(run, keep=Last(1), mirror=Mirror(far, keep=BEST)), 2)
    assert drain(follower, best=1) == [1, 2, "finished"]
    with CheckpointManager(run, keep=Last(1), mirror=Mirror(far, keep=BEST)) as writer:
        save(writer, 3)
    assert (steps_of(follower), steps_of(CheckpointManager(far))) == ([3], [1, 3])


def test_a_mirror_without_a_best_rule_holds_only_for_its_own_follower(tmp_path):
    for follows, expected in (("near", [4]), ("far", [1, 2, 3, 4])):
        root = tmp_path / follows
        drain(CheckpointManager(root / follows))
        train(CheckpointManager(root / "near", keep=Last(1), mirror=root / "far"), 4)
        assert steps_of(CheckpointManager(root / "far")) == expected


def test_a_step_means_its_preferred_save_and_a_failing_mirror_only_warns(tmp_path, run):
    with CheckpointManager(run, keep=None, mirror=tmp_path / "far") as writer:
        save(writer, 1, 2)
        writer.restore(state := marked(0), 1)
        again = writer.save(2, state)
    writer.add_metrics(2, {"loss": 1})
    assert writer.best("loss", "min").path == again.path
    shutil.rmtree(tmp_path / "far")
    (tmp_path / "far").write_text("")
    with pytest.warns(CheckpointWarning, match="recorded, but not yet in"):
        writer.add_metrics(1, {"loss": 0})
    assert CheckpointManager(run).best("loss", "min").step == 1


def test_a_damaged_score_is_mended_from_the_mirror(tmp_path, run):
    with CheckpointManager(run, keep=BEST, mirror=tmp_path / "far") as writer:
        (best,) = save(writer, 1)
    writer.add_metrics(1, {"loss": 0})
    metric_files(best)[0].write_bytes(b"torn")
    with CheckpointManager(run, keep=BEST, mirror=tmp_path / "far") as writer:
        save(writer, 2)
    assert CheckpointManager(run).best("loss", "min").step == 1


@pytest.mark.slow
def test_a_trainers_run_is_followed_through_a_roll_back_and_an_edit(launch, run):
    def train(**more):
        settings = {"max_steps": 6, "save_steps": 2, "attach": {"keep": [Last(1), Best("judged", "min")]}}
        outcome = launch(partial(trainer_jobs.job, eval_strategy="steps", eval_steps=2, **settings, **more), 1, run)
        assert len(outcome.warnings) == ("learning_rate" in more)
        return outcome.error

    follower = CheckpointManager(run)
    checkpoints = follower.follow("eval", timeout=0)
    assert isinstance(train(events={4: signal.SIGTERM}), ckptkit.Preempted)
    first, old = next(checkpoints), next(checkpoints)
    weights = ckptkit.load_weights(old)
    assert train(resume=first.path, learning_rate=0.5) is None
    assert_same(ckptkit.load_weights(old), weights)
    follower.add_metrics(old, {"judged": 2})
    later = list(checkpoints)
    assert [each.step for each in (first, old, *later)] == [2, 4, 4, 6] and later[0].path == old.path
    assert "_abandoned" in follower.best("judged", "min").path
    follower.add_metrics(6, {"judged": 1})
    with open(Path(later[1].path, "trainer_state.json"), "a") as file:
        file.write("\n")
    assert command("seal", "--force", later[1].path)[0] == 0 and follower.best("judged", "min").step == 6
    assert [line.split()[1:3] for line in command("status", run.parent)[1].splitlines()[1:]] == [["finished", "6"]]


def test_a_stored_follower_and_its_metrics_open(run):
    shutil.copytree(DIRECTORY / "format-2-followed", run)
    manager = CheckpointManager(run)
    assert [each.metrics for each in manager.checkpoints()] == [{"loss": 0.5}, {}] and ckptkit.verify(run).ok
    assert drain(manager) == [2, "finished"]
    (status,) = json.loads(command("status", run, "--json")[1])["runs"]
    assert (status["state"], status["step"], status["mirror_step"]) == ("finished", 2, 2)


EVALUATOR = """
    import json, sys, ckptkit
    options = json.loads(sys.argv[2])
    run = ckptkit.CheckpointManager(sys.argv[1], storage_options=options)
    checkpoints = run.follow("eval", timeout=120)
    print("ready", flush=True)
    for checkpoint in checkpoints:
        mark = ckptkit.load_weights(checkpoint, storage_options=options)["w"][0]
        print(int(mark), flush=True)
        if checkpoint.step == int(sys.argv[3]):
            input()
        run.add_metrics(checkpoint, {"loss": abs(mark - 6)})
"""


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["disk", pytest.param("s3", marks=pytest.mark.s3)])
def test_an_evaluator_of_the_mirror_is_killed_and_goes_on_beside_a_live_job(make_place, run, kind):
    place, state = make_place(kind), marked(0)
    arguments = place / "far", json.dumps(place.options)
    writer = CheckpointManager(run, keep=BEST, mirror=place / "far", storage_options=place.options)
    with start_python(EVALUATOR, *arguments, 2) as first, writer:
        assert first.stdout.readline() == "ready\n"
        for step in writer.steps(state, 9, every=1):
            state["model"]["w"].fill_(step)
            if step in (2, 3):
                assert first.stdout.readline() == f"{step - 1}\n"
            if step == 3:
                first.kill()
                second = start_python(EVALUATOR, *arguments, 0)
                assert second.stdout.readline() == "ready\n"
    assert sorted(map(int, second.communicate(timeout=120)[0].split())) == list(range(2, 10))
    assert second.returncode == 0 and place.manager("far").best("loss", "min").step == 6
    assert 6 in steps_of(CheckpointManager(run))


def test_export_does_not_pass_off_the_best_so_far_as_the_best(run, tmp_path):
    def score_early(step):
        if step == 3:
            manager.wait()
            manager._saver.copies.await_copies()
            drain(evaluator, best=4)

    manager, evaluator = (
        CheckpointManager(run, keep=BEST, mirror=tmp_path / "mirror"),
        CheckpointManager(tmp_path / "mirror"),
    )
    drain(evaluator)
    train(manager, 5, score_early)
    export = ["export", tmp_path / "mirror", tmp_path / "best.safetensors", "--force", "--best"]
    assert "step 2 is only the best so far" in command(*export)[2]
    assert drain(evaluator, best=4) == [3, 4, 5, "finished"] and command(*export)[::2] == (0, "")
    export[1] = run
    status, _, errors = command(*export)
    assert status == 2 and "no loss for step 3, 4, 5" in errors and "ckptkit copy" in errors
    command("copy", tmp_path / "mirror", run)
    status, output, errors = command(*export)
    assert (status, errors) == (0, "") and "step-00000004" in output


def test_a_job_says_once_that_it_prunes_what_has_no_score(run, capsys):
    drain(CheckpointManager(run))
    train(CheckpointManager(run, keep=BEST), 10)
    assert not capsys.readouterr().err
    train(CheckpointManager(run, keep=BEST), 14)
    assert capsys.readouterr().err.count("without the metric 'loss'") == 1


def test_a_follower_that_waits_outlasts_an_outage(run, monkeypatch):
    def names(storage, path, real=LocalStorage.names):
        if next(failures, None):
            raise ConnectionAbortedError(errno.ECONNABORTED, "The store cannot be reached")
        return real(storage, path)

    train(CheckpointManager(run), 1)
    checkpoints, failures = CheckpointManager(run).follow(), iter([True] * 3)
    monkeypatch.setattr(LocalStorage, "names", names)
    with pytest.warns(CheckpointWarning, match="waits for it") as warned:
        assert [each.step for each in checkpoints] == [1]
    assert len(warned) == 1
