"""Fail the Nth call of the storage interface, for every N."""

import errno
import itertools
import json
import math
import os
import random
from contextlib import contextmanager
from pathlib import Path

import pytest

from ckptkit.storage import Storage, files, local, remote, s3, system
from tests import file_systems
from tests.places import Place
from tests.proofs import scenarios, trainer_scenarios
from tests.proofs.scenarios import RUN, as_parameters, quietly
from tests.support import marked, steps_of

SCENARIOS = scenarios.SCENARIOS | trainer_scenarios.SCENARIOS
ERRORS = {
    "EIO": lambda: OSError(errno.EIO, "injected"),
    "ENOSPC": lambda: OSError(errno.ENOSPC, "injected"),
    "KeyboardInterrupt": KeyboardInterrupt,
}
STORAGE_CALLS = sorted((Storage.__abstractmethods__ | {"abort_uploads"}) - {"join", "split", "resolve"})
FILE_CALLS = [
    *((reader, "read_into") for reader in (files.FileReader, remote.RangeReader)),
    *(
        (writer, "write_block")
        for writer in (files.FileWriter, files.SequentialWriter, remote._Upload, s3._MultipartUpload)
    ),
    *((writer, "finish") for writer in (remote._Upload, s3._MultipartUpload)),
    (system, "fsync"),
]


class Fault:
    """Call number `first` fails, and if `persistent` all later ones. A `late` one has had its effect."""

    def __init__(self, first, make_error=ERRORS["EIO"], persistent=False, late=False):
        self.first, self.last, self.make_error, self.late = first, math.inf if persistent else first, make_error, late
        self.failed = []

    def __repr__(self):
        return f"{self.make_error()!r} in calls {self.first} to {self.last} {self.failed[:1]}, late={self.late}"

    @contextmanager
    def injected(self, place):
        counter = itertools.count()

        def wrap(name, function):
            def call(*arguments, **options):
                if not self.first <= next(counter) <= self.last:
                    return function(*arguments, **options)
                self.failed.append(name)
                if self.late and len(self.failed) == 1 and name != "lock":
                    function(*arguments, **options)
                raise self.make_error()

            return call

        with pytest.MonkeyPatch.context() as patch:
            for owner, name in (*((type(place.storage), name) for name in STORAGE_CALLS), *FILE_CALLS):
                patch.setattr(owner, name, wrap(name, getattr(owner, name)))
            yield

    def strike(self, place, action, acknowledged):
        """What stands acknowledged afterwards. Nothing but the fault itself may come out."""
        with self.injected(place), quietly():
            try:
                return action(place)
            except (OSError, KeyboardInterrupt) as error:
                assert self.failed and (isinstance(error, KeyboardInterrupt) or "injected" in str(error)), error
                return acknowledged


@pytest.fixture(autouse=True)
def no_real_syncs(monkeypatch):
    """Nothing here cuts the power, and they would take most of the time."""
    monkeypatch.setattr(os, "fsync", lambda fd: None)


@pytest.fixture(autouse=True)
def trials_run_once(tmp_path, monkeypatch):
    """Thousands of fresh directories would each repeat them. tests/test_file_systems.py makes the trials fail."""
    find_abilities = local.find_abilities
    monkeypatch.setattr(local, "find_abilities", lambda directory, device: find_abilities(str(tmp_path), device))


def copies(place, scenario):
    """Fresh copies of the scenario's start, without end."""
    template = Place(place / "template", place.options)
    scenario.prepare(template)
    contents = place.files("template")
    for number in itertools.count():
        place.fill(str(number), contents)
        yield Place(place / str(number), place.options)
        if place.fs.exists(place / str(number)):
            place.fs.rm(place / str(number), recursive=True)


def check(scenario, place, acknowledged, *faults):
    try:
        scenario.check(place, acknowledged)
    except Exception as error:
        raise AssertionError(f"after {faults}") from error


@pytest.mark.parametrize("name", as_parameters(SCENARIOS))
def test_a_fault_at_any_call(place, name, one_s3_client, torture, tally):
    scenario, chance, cases = SCENARIOS[name], random.Random(name), 0
    fresh, kinds = copies(place, scenario), list(itertools.product(ERRORS.values(), (False, True), (False, True)))

    def kinds_for(number):
        """The quick form gives each call on a disk one kind of failure, and elsewhere some of the calls."""
        if place.root.startswith("s3"):
            stride = 50 if scenario.is_long else 20
            return chance.sample(kinds, 1) if torture or number % stride == len(name) % stride else []
        if scenario.is_long:
            return chance.sample(kinds, 3 if torture else number % (3 if place.is_local else 9) == 0)
        if torture or "drop-in" in name:
            return kinds
        return chance.sample(kinds, place.is_local or number % 2 == len(name) % 2)

    for number in itertools.count():
        for kind in kinds_for(number):
            fault, copy = Fault(number, *kind), next(fresh)
            check(scenario, copy, fault.strike(copy, scenario.action, scenario.acknowledged_before), fault)
            cases += bool(fault.failed)
            if not fault.failed:
                assert number > 7
                tally("storage calls failed", cases)
                return


def test_a_failed_listing_of_a_new_shared_copy_is_the_error_that_comes_out(tmp_path, monkeypatch):
    """A thread that checks the old copy shifts the numbers of the calls, so the proof above may pass over these."""
    scenario, entries = SCENARIOS["a fine-tune with extras"], local.LocalStorage.entries
    for number, copy in enumerate(copies(Place(str(tmp_path)), scenario)):
        earlier, listings = copy.steps(RUN), itertools.count()

        def fail_once(storage, directory, number=number, earlier=earlier, listings=listings):
            name = os.path.basename(directory)
            if name.startswith("frozen-") and name not in earlier and next(listings) == number:
                raise OSError(errno.EIO, "injected")
            return entries(storage, directory)

        with monkeypatch.context() as patch, quietly():
            patch.setattr(local.LocalStorage, "entries", fail_once)
            try:
                scenario.action(copy)
            except OSError as error:
                assert "injected" in str(error)
        scenario.check(copy, scenario.acknowledged_before)
        if next(listings) <= number:
            break
    assert number >= 2


def test_a_fault_at_any_call_where_files_cannot_be_renamed(tmp_path, monkeypatch, torture, tally):
    file_systems.without_renames(monkeypatch)
    chance, cases = random.Random(0), 0
    for name in [name for name in SCENARIOS if "drop-in" not in name] if torture else ["a save that prunes"]:
        scenario = SCENARIOS[name]
        if name in trainer_scenarios.SCENARIOS:  # such a file system is a FUSE mount, where folders are never moved
            monkeypatch.setattr(local.LocalStorage, "locks_reach_everyone", lambda storage, directory: False)
        numbers = itertools.count(0, 1 if torture else 3)
        for number, copy in zip(numbers, copies(Place(str(tmp_path / name)), scenario), strict=False):
            fault = Fault(number, chance.choice(list(ERRORS.values())), chance.random() < 0.5, chance.random() < 0.5)
            acknowledged = fault.strike(copy, scenario.action, scenario.acknowledged_before)
            for folder in Path(copy / RUN).glob("checkpoint-*"):
                if not any(folder.iterdir()):  # on a mounted bucket, a directory vanishes with its last file
                    folder.rmdir()
            check(scenario, copy, acknowledged, fault)
            if not fault.failed:
                break
            cases += 1
    assert cases > 20
    tally("storage calls failed", cases)


@pytest.mark.parametrize("name", as_parameters(SCENARIOS))
def test_a_second_fault_during_the_recovery(tmp_path, name, torture, tally):
    """The first is persistent, so it leaves the most to recover from. Each gets one second fault, or every eighth."""
    scenario, chance, cases = SCENARIOS[name], random.Random(name), 0
    fresh, errors = copies(Place(str(tmp_path)), scenario), list(ERRORS.values())
    for number in itertools.count(0, 9 if scenario.is_long else 1 if torture else 2):
        for later in itertools.count(number % 8, 8) if torture else [chance.randrange(10 if "drop-in" in name else 90)]:
            first = Fault(number, chance.choice(errors), persistent=True, late=chance.random() < 0.5)
            second, copy = (
                Fault(later, chance.choice(errors), chance.random() < 0.5, chance.random() < 0.5),
                next(fresh),
            )
            acknowledged = first.strike(copy, scenario.action, scenario.acknowledged_before)
            if not first.failed:
                tally("pairs of faults, the second in the recovery", cases)
                return
            acknowledged = second.strike(copy, scenario.recover, acknowledged)
            check(scenario, copy, acknowledged, first, second)
            if not second.failed:
                break
            cases += 1


def notes_lag(place):
    return not json.loads(place.read(f"{RUN}/.run.json"))["has_committed"] and place.verify(RUN).ok


def test_a_failed_save_is_never_swallowed_leaves_no_litter_and_can_be_made_again(tmp_path):
    assert Place(str(tmp_path)).storage.can_rename(str(tmp_path))  # runs the trials, whose own writes may be refused
    for number in itertools.count():
        place, fault = Place(str(tmp_path / str(number))), Fault(number)
        manager = place.manager(RUN)
        acknowledged = fault.strike(place, lambda _, manager=manager: manager.save(1, marked(1)).step, 0)
        if not fault.failed:
            break
        # A look may fail without harm, and so may the update of the run's notes once the save is committed.
        assert not acknowledged or fault.failed[0] in ("entries", "open", "read_into") or notes_lag(place), fault
        assert steps_of(manager) == [1] or not place.names(RUN)
        manager.save(1, marked(1))
        assert steps_of(manager) == [1]
    assert number > 20
