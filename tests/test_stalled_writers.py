"""A writer that has stalled, and goes on after others have taken it for dead."""

from contextlib import contextmanager, suppress

import pytest

from ckptkit import CheckpointError, DirectoryInUseError, Last
from ckptkit.run import commit, repair
from ckptkit.run.copying import copy_checkpoint
from ckptkit.run.directory import Run
from ckptkit.run.place import Place as RunPlace
from ckptkit.run.records import VanishedError, inspect
from ckptkit.storage.progress import Meter
from tests.support import marked, overwritten

REVOKED = DirectoryInUseError, FileNotFoundError
FILES = ["model.safetensors", "state.json", "manifest.json"]


@pytest.fixture(autouse=True)
def two_lines(place):
    """The machines a and b have each gone on from step 1, to steps 2 and 3. A mark is ten or twenty times the step."""
    place.manager("first").save(1, marked(1))
    for machine, factor in (("a", 10), ("b", 20)):
        place.fill(machine, place.files("first"))
        with place.manager(machine, keep=None) as manager:
            manager.restore(state := marked(0))
            for step in (2, 3):
                manager.save(step, overwritten(state, marked(factor * step)), metrics={"mark": factor * step})


def copy(place, machine, step, **options):
    """What a mirror's thread does with one checkpoint."""
    mirror = RunPlace(Run(place.storage, place / "mirror"))
    source = inspect(place.storage, place / f"{machine}/step-{step:08d}")
    slot, _ = copy_checkpoint(source, mirror.run, Meter(), **options)
    mirror.refresh()
    mirror.tidy(below=slot)


def marks_in_mirror(place):
    """Of the checkpoints there, which must all be intact."""
    items = place.verify("mirror").items
    assert all(item.status in ("ok", "incomplete") for item in items), items
    return sorted(item.checkpoint.metrics["mark"] for item in items if item.status == "ok")


@contextmanager
def before_writing(place, name, meanwhile):
    kind, waiting = type(place.storage), [meanwhile]
    create = kind.create

    def stall(storage, path, *arguments):
        if path.endswith(name) and waiting:
            waiting.pop()()
        return create(storage, path, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kind, "create", stall)
        yield
    assert not waiting


@pytest.mark.parametrize("name", FILES)
def test_a_copy_that_was_swept_harms_no_other_lines_copy_of_its_step(place, name):
    def sweep_and_copy():
        copy(place, "b", 3), copy(place, "b", 2)

    with before_writing(place, name, sweep_and_copy), pytest.raises(REVOKED):
        copy(place, "a", 2)
    assert marks_in_mirror(place) == [40, 60]
    copy(place, "a", 2)
    assert marks_in_mirror(place) == [20, 40, 60]
    assert place.verify("mirror/step-00000002").items[0].checkpoint.metrics["mark"] == 20


@pytest.mark.parametrize("name", FILES)
def test_a_copy_that_another_has_finished_and_pruned_harms_none_either(place, name):
    def finish_prune_and_copy():
        copy(place, "a", 2), copy(place, "b", 3)
        commit.delete(place.storage, place / "mirror/step-00000002")
        copy(place, "b", 2)

    with before_writing(place, name, finish_prune_and_copy), pytest.raises(REVOKED):
        copy(place, "a", 2)
    assert marks_in_mirror(place) == [40, 60]


def test_a_copy_that_joined_one_begun_after_its_look_harms_none_either(place, monkeypatch):
    take = commit.Claim.take

    def take_second(claim):
        monkeypatch.setattr(commit.Claim, "take", take)
        first = commit.Claim(place.storage, claim.path, is_alone=False, copy_of=checksum)
        first.take()
        claim.take()

    def finish_prune_and_copy():
        place.fill("mirror/step-00000002", place.files("a/step-00000002"))
        commit.delete(place.storage, place / "mirror/step-00000002")
        copy(place, "b", 2)

    checksum = inspect(place.storage, place / "a/step-00000002").manifest.checksum
    monkeypatch.setattr(commit.Claim, "take", take_second)
    with before_writing(place, "model.safetensors", finish_prune_and_copy), pytest.raises(REVOKED):
        copy(place, "a", 2)
    assert marks_in_mirror(place) == [40]


@pytest.mark.parametrize("lack", ["weights only", "a missing file"])
def test_a_stalled_completion_or_repair_of_a_pruned_copy_harms_none_either(place, lack):
    def prune_and_copy():
        commit.delete(place.storage, place / "mirror/step-00000002")
        copy(place, "b", 2)

    copy(place, "a", 2, weights_only=lack == "weights only")
    if lack == "a missing file":
        place.fs.rm(place / "mirror/step-00000002/state.json")
    with before_writing(place, "state.json", prune_and_copy), suppress(OSError, CheckpointError):
        copy(place, "a", 2)
    assert marks_in_mirror(place) == [40]


@pytest.mark.parametrize("lost", ["state.json", "manifest.json"])
def test_a_repair_that_stalled_before_it_wrote_leaves_the_names_next_owner_alone(place, lost):
    copy(place, "a", 2)
    place.write(f"mirror/step-00000002/{lost}", b"nonsense")
    damaged = inspect(place.storage, place / "mirror/step-00000002")
    commit.delete(place.storage, damaged.path)
    copy(place, "b", 2)
    with pytest.raises(VanishedError, match="pruned"):
        repair.mend(damaged, inspect(place.storage, place / "a/step-00000002"), Meter())
    assert marks_in_mirror(place) == [40]


@pytest.mark.s3
@pytest.mark.parametrize("place", ["s3"], indirect=True)
def test_a_copy_that_finishes_a_killed_one_aborts_its_uploads(place):
    checksum = inspect(place.storage, place / "a/step-00000002").manifest.checksum
    commit.Claim(place.storage, place / "mirror/step-00000002", is_alone=False, copy_of=checksum).take()
    name, key = place.root.removeprefix("s3://"), "mirror/step-00000002/model.safetensors"
    place.fs.call_s3("create_multipart_upload", Bucket=name, Key=key)
    copy(place, "a", 2)
    assert not place.fs.call_s3("list_multipart_uploads", Bucket=name, Prefix=key).get("Uploads")
    assert marks_in_mirror(place) == [20]


def test_a_copy_passes_over_an_unfinished_folder_and_a_finished_one(place):
    files = place.files("a/step-00000002")
    place.write("mirror/step-00000002/.incomplete", b"token")
    place.fill("mirror/step-00000002-r1", files)
    copy(place, "b", 2)
    assert marks_in_mirror(place) == [20, 40]


def test_a_fresh_start_frees_the_names(place):
    def job(*steps):
        with place.manager("run", keep=Last(1)) as manager:
            manager.restore(marked(0))
            return [manager.save(step, marked(step)).path for step in steps]

    job(1)
    place.write("run/.reserved/step-00000002", b"token")
    place.fs.rm(place / "run/step-00000001", recursive=True)
    assert job(2) == [place / "run/step-00000002"]
    assert not place.fs.exists(place / "run/.reserved/step-00000002")
