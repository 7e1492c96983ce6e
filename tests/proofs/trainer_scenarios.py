"""Faults in a run under Trainer's names, where a plain Trainer takes any `checkpoint-N` for finished."""

import os
import re
from pathlib import Path

import ckptkit
from ckptkit import Last
from ckptkit.run import commit, position
from ckptkit.run.directory import Run
from ckptkit.run.formats.tool_paths import TRAINER
from ckptkit.run.records import Status
from ckptkit.run.trainer_names import can_move_folders
from tests.proofs.scenarios import RUN, Scenario, quietly, write_unsynced
from tests.support import command

STATE, OTHER = "trainer_state.json", "notes.txt"


def files_of(version):
    return {STATE: b'{"global_step": %d}' % version, OTHER: b"%d" % version * 600}


def version_in(folder):
    """Raises unless the files are those of one save."""
    found = {name: Path(folder, name).read_bytes() for name in (STATE, OTHER)}
    version = int(found[OTHER][:1])
    assert found == files_of(version)
    return version


def open_run(place, version=0, **options):
    """A manager as `attach` makes it, its state, and the versions that it has loaded."""
    loaded = [0]
    files = ckptkit.Files(
        lambda folder: write_unsynced(folder, files_of(version)), lambda folder: loaded.append(version_in(folder))
    )
    return place.manager(RUN, weights=TRAINER, **options), {TRAINER: files}, loaded


def save(place, step, version, start=None, keep=None):
    position._process_id.cache_clear()  # as a new process, which takes no earlier save for its own
    manager, state, _ = open_run(place, version, keep=keep)
    with manager:
        manager.restore(state, start)
        manager.save(step, state)
    return version


def three_saves(place):
    for step in (1, 2, 3):
        save(place, step, step)


def shown(place):
    return [name for name in place.steps(RUN) if re.fullmatch(r"checkpoint-\d+", name)]


class UnderTrainersNames(Scenario):
    is_long = True

    def check(self, place, acknowledged):
        if can_move_folders(place.storage, place.root):  # elsewhere the manifest decides
            for name in shown(place):
                version_in(place / f"{RUN}/{name}")
        super().check(place, acknowledged)

    def recover(self, place, version=8):
        return save(place, version, version, keep=Last(1))

    def _restored(self, place):
        manager, state, loaded = open_run(place)
        with quietly():
            manager.restore(state, rng=False)
        return loaded[-1]

    def _check_no_litter(self, place):
        assert [name.strip("_")[:12] for name in place.steps(RUN)] == ["checkpoint-9"], place.names(RUN)


class Resealing(Scenario):
    def check(self, place, acknowledged):
        (item,) = place.verify(RUN).items
        assert item.status == "ok" or not acknowledged
        assert item.status != "ok" or item.checkpoint.metrics == {"score": 1}


def with_an_edit(place):
    save(place, 1, 1)
    place.manager(RUN).add_metrics(1, {"score": 1})
    place.write(f"{RUN}/checkpoint-1/{STATE}", b'{"global_step": 1, "save_steps": 5}')


class DeletingTrainersOwn(Scenario):
    def check(self, place, acknowledged):
        for name in shown(place):
            version_in(place / f"{RUN}/{name}")
        assert all(each.status is not Status.DAMAGED for each in Run(place.storage, place / RUN).records().values())


def with_trainers_own(place):
    os.makedirs(folder := place / f"{RUN}/checkpoint-1")
    write_unsynced(folder, files_of(1))


SCENARIOS = {
    "a save that prunes under Trainer": UnderTrainersNames(
        three_saves, lambda place: save(place, 4, 4, keep=Last(1)), 3
    ),
    "a roll-back under Trainer": UnderTrainersNames(three_saves, lambda place: save(place, 2, 4, start=1), 3),
}
COMMANDS = {
    "seal --force": Resealing(
        with_an_edit, lambda place: int(command("seal", "--force", place / f"{RUN}/checkpoint-1")[0] == 0)
    ),
    "the guard's deletion": DeletingTrainersOwn(
        with_trainers_own,
        lambda place: commit.delete_foreign(place.storage, place / f"{RUN}/checkpoint-1", [STATE, OTHER]) or 0,
    ),
}
