"""Three machines and one mirror, through any sequence of jobs and accidents. It uses public names alone."""

import itertools
import json
import os
import random

import pytest

from ckptkit import Best, Every, Last
from tests.places import Place
from tests.proofs.jobs import Job, RunningJob
from tests.proofs.run_model import Model, RollBack, Save, View
from tests.support import command

MACHINES = ["a", "b", "c"]
PLACES = [*MACHINES, "mirror"]
KEEPS = [
    None,
    (Last(1),),
    (Last(2),),
    (Last(1), Every(10)),
    (Last(1), Best("loss", "min")),
    (Last(2), Best("loss", "min", weights_only=True)),
    (Last(1), Last(3, weights_only=True), Every(10, weights_only=True)),
]
# What a job may be told, if the run really is in that state.
FAIR_REFUSALS = {"CorruptCheckpointError", "NoCheckpointError"}


class World:
    def __init__(self, place, seed):
        self.place, self.chance, self.log = place, random.Random(seed), []
        self.marks, self.held = itertools.count(1), None
        self.begin_a_run()

    def begin_a_run(self):
        self.model, self.views = Model(), {name: View() for name in PLACES}
        self.mirror_rules, self.spoiled, self.pins, self.all_roll_backs = set(), set(), set(), set()
        self.run(Job("a", self.saves(1, kinds=["good"])))

    def act(self):
        operations = [self.train] * 6 + [self.lose_the_mirror_for_a_while] * 3 + [self.kill, self.roll_back] * 2
        operations += [self.two_jobs] * 3 + [self.damage, self.lose_a_disk, self.upload_late] * 2
        self.chance.choice([*operations, self.pin, self.unpin, self.idle, self.lose_everything])()

    def train(self):
        self.run(self.job())

    def lose_the_mirror_for_a_while(self):
        self.run(self.job(fault="outage", fault_at=self.chance.choice([0, 0, self.chance.randrange(120)])))

    def kill(self):
        self.run(self.job(fault="kill", fault_at=self.moment()))

    def roll_back(self):
        job = self.job(fault=self.chance.choice([None, None, "outage"]))
        if good := [each for name in (job.machine, "mirror") for each in self.views[name].good()]:
            job.goes_back_to = self.chance.choice(good).checkpoint.path
            self.run(job)

    def two_jobs(self):
        first = self.job(saves=self.saves(1), fault="hold", fault_at=self.moment())
        second = self.job(machine=self.chance.choice([first.machine, *MACHINES]))
        second.saves = self.chance.choice([[], second.saves, second.saves])
        self.run(first, second)

    def pin(self):
        job = self.job(saves=self.saves(1), pins=True)
        if self.run(job).reported("closed"):
            self.pins.add((job.machine, job.saves[0][1]))

    def unpin(self):
        if not self.pins:
            return
        self.pins.remove(pin := self.chance.choice(sorted(self.pins)))
        machine, step = pin[0], self.model.saves[pin[1]].step
        self.pins = {each for each in self.pins if each[0] != machine or self.model.saves[each[1]].step != step}
        self.log.append(f"unpin {pin}")
        options = [f"-o{key}={json.dumps(value)}" for key, value in (self.place.options or {}).items()]
        command("pin", self.place / machine, f"--step={step}", "--undo", *options)
        self.look()
        is_there = any(each.mark == pin[1] and each.is_intact for each in self.views[machine].copies)
        if self.run(self.job(machine=machine)).reported("closed") and is_there:
            pinned = [each.mark for each in self.views["mirror"].copies if each.checkpoint.pinned and each.is_intact]
            assert pin[1] not in pinned, "a pin that was removed in the directory stays in the mirror"

    def idle(self):
        """A finished run that is started again and again."""
        job = self.job(saves=[], has_steps_left=False)
        self.run(job), self.run(job)
        before = self.place.names("mirror")
        self.run(job)
        assert self.place.names("mirror") == before, "the mirror never comes to rest"

    def damage(self):
        name = self.chance.choice(PLACES)
        if copies := sorted(self.views[name].copies, key=lambda each: each.mark)[-2:]:
            copy, file = self.chance.choice(copies), self.chance.choice(["model.safetensors"] * 3 + ["manifest.json"])
            if copy.is_intact:
                self.log.append(f"damage {name}/{copy.folder}/{file}")
                self.chance.choice([self.place.flip_bit, self.place.remove])(f"{name}/{copy.folder}/{file}")
                self.spoiled.add((name, copy.folder))
                self.pins = {each for each in self.pins if each[1] != copy.mark}
                self.look()

    def lose_a_disk(self):
        machine = self.chance.choice(MACHINES)
        if self.views["mirror"].copies:  # or the next job would begin another run
            self.log.append(f"lose {machine}")
            self.remove(machine)
            self.pins = {each for each in self.pins if each[0] != machine}
            self.look()

    def upload_late(self):
        """A copy that some cache has held back reaches the mirror."""
        machine, taken = self.chance.choice(MACHINES), self.place.steps("mirror")
        if copies := [each for each in self.views[machine].good() if each.folder not in taken]:
            folder = self.chance.choice(copies).folder
            self.log.append(f"late upload of {machine}/{folder}")
            files = self.place.files(f"{machine}/{folder}")
            self.place.fill(f"mirror/{folder}", {name: data for name, data in files.items() if name[0] != "."})
            self.look()

    def lose_everything(self):
        """The machines go, and the mirror's folders are left as a mount leaves them that has uploaded nothing."""
        if self.chance.random() < 0.6 or not self.run(self.job(saves=self.saves(1, ["good"]))).reported("closed"):
            return
        self.log.append("lose everything")
        folders = [name for name in self.place.steps("mirror") if name.startswith("step-")]
        for name in [*MACHINES, *(f"mirror/{folder}" for folder in folders)]:
            self.remove(name)
        self.place.write(f"mirror/{folders[-1]}/.incomplete", b"token")
        (job := RunningJob(Job("b"), self.place)).run()
        assert not job.reported("restored"), "promise 5: a run that lost its checkpoints looks like a first run"
        self.remove(f"mirror/{folders[-1]}")
        (job := RunningJob(Job("a", self.saves(1), fault="kill", fault_at="manifest.json"), self.place)).run()
        assert job.reported("restored") == [0], "promise 5: with its step folders removed, it does not start afresh"
        self.begin_a_run()

    def job(self, **choices):
        chance = self.chance
        usual = {
            "machine": chance.choice(MACHINES),
            "saves": self.saves(chance.randint(1, 4)),
            "keep": chance.choice(["left out", *KEEPS]),
            "mirror_keep": chance.choice(["a bare path"] * 14 + KEEPS),
        }
        return Job(**usual | choices)

    def saves(self, count, kinds=("good",) * 7 + ("nan", "weights")):
        chance = self.chance
        return [
            (chance.choice([0, 1, 1, 2, 5, 30]), next(self.marks), chance.choice(kinds), chance.randrange(50))
            for _ in range(count)
        ]

    def moment(self):
        return self.chance.choice(["manifest.json", self.chance.randrange(40), self.chance.randrange(140)])

    def remove(self, name):
        if self.place.fs.exists(self.place / name):
            self.place.fs.rm(self.place / name, recursive=True)

    def look(self, names=PLACES):
        self.views = self.views | {name: View.of(self.place, name) for name in names}

    def run(self, job, meanwhile=None):
        """Run a job, and another while it is held, and check what they have done."""
        self.log.append(job)
        before, running, other = self.views, RunningJob(job, self.place), None
        try:
            if running.run():
                self.note_saves(running, before)
                self.look([job.machine, "mirror"])
                files = {name: set(self.place.names(name)) for name in (job.machine, "mirror")}
                self.held = running
                other, self.held = self.run(meanwhile), None
                if not meanwhile.saves and self.views["mirror"].marks() <= before["mirror"].marks():
                    gone = {name for place in files for name in files[place] - set(self.place.names(place))}
                    assert self.place.is_local or not gone, f"promise 4: a job that only started has removed {gone}"
                running.run()
        finally:
            running.kill()
        self.log.append(running.events)
        self.note_saves(running, before)
        self.look([job.machine, "mirror"])
        self.check_restore(running, before)
        self.check_outcome(running, other)
        self.check_what_stays(job, before, [job, meanwhile] if other else [job])
        self.note_rules(running, [job, meanwhile] if other else [job])
        return running

    def note_saves(self, running, before):
        job, model = running.job, self.model
        if not running.reported("restored"):
            return
        (base,), views = running.reported("restored"), [before[job.machine], before["mirror"]]
        certain, possible = model.known_roll_backs(views)
        if any(view.damaged - {each.folder for each in view.copies} for view in views):
            possible = frozenset(self.all_roll_backs)
        seen = {each.mark: each for view in views for each in view.copies}
        good = {each.mark for view in views for each in view.good()}
        ahead = [mark for mark in seen if base and model.rank(mark) > model.rank(base)]
        if job.goes_back_to and job.saves:
            roll_back = frozenset([RollBack(base, job.saves[0][1])])
            is_certain = any(mark in good and model.is_living(mark, possible) for mark in ahead)
            certain, possible = certain | roll_back if is_certain else certain, possible | roll_back
            self.all_roll_backs |= roll_back
        if base and not model.is_living(base, possible):
            model.in_doubt.add(base)
        model.in_doubt.update(
            mark for mark in seen if mark not in good and (not base or mark in ahead or base not in good)
        )
        if base and not model.is_living(base, model.known_roll_backs(views)[1]):
            model.in_doubt.update(mark for mark in seen if mark not in good)
        line = model.saves[base].line if base else frozenset()
        for (mark, step), (_, _, kind, loss) in zip(running.reported("saving"), job.saves, strict=False):
            line |= {mark}
            model.saves[mark] = Save(step, kind, loss, line, certain, possible)

    def check_restore(self, running, before):
        job, views = running.job, [before[running.job.machine], before["mirror"]]
        if not running.reported("restored"):
            ((kind, message),) = running.reported("raised")
            assert kind in FAIR_REFUSALS and not any(view.good() for view in views), f"it cannot resume: {message}"
        elif not (restored := running.reported("restored")[0]):
            assert not any(view.copies or view.damaged for view in views), "promise 5: it started afresh"
        elif not job.goes_back_to:
            self.model.check_choice(restored, views, self.all_roll_backs)

    def check_outcome(self, running, other):
        job, beside = running.job, other or self.held
        if not running.reported("restored"):
            return
        for kind, message in running.reported("raised"):
            has_rival = beside is not None and beside.job.machine == job.machine and kind != "AssertionError"
            is_cut_off = job.fault == "outage" and "outage" in message
            has_found_damage = kind == "CorruptCheckpointError" and not job.saves
            assert has_rival or is_cut_off or has_found_damage, f"promise 4: nothing should stop it: {message}"
            if has_rival and other is not None:
                assert not other.reported("raised"), "promise 4: of two writers in one directory, neither goes on"
        last = running.reported("saved")[-1:]
        is_overtaken = beside is not None and beside.reported("saved")
        if last and not is_overtaken:
            whole = [each.mark for each in self.views[job.machine].copies if each.is_intact]
            assert last[0] in whole or job.fault == "kill", f"promise 4: save {last} returned, and is not whole"
        if running.reported("closed"):
            mirror = self.views["mirror"]
            restored = [mark for mark in running.reported("restored") if mark and not job.goes_back_to]
            for mark in last or restored:
                has_it = any(each.mark == mark for each in mirror.seeming())
                has_better = beside is not None and mirror.furthest(mirror.good()) >= self.model.saves[mark].step
                is_displaced = is_overtaken and self.model.saves[mark].kind != "good"
                assert has_it or has_better or is_displaced, f"promise 3: it closed, and the mirror lacks {mark}"

    def check_what_stays(self, job, before, jobs):
        for name in (job.machine, "mirror"):
            old, new = before[name], self.views[name]
            assert new.furthest(new.seeming()) >= old.furthest(old.good()), f"promise 1: {name} has lost its furthest"
            unexplained = {folder for folder in new.damaged if (name, folder) not in self.spoiled}
            assert not unexplained, f"promise 4: {name} has damage in {unexplained}"
        for machine, mark in self.pins:
            assert mark in self.views[machine].marks() & self.views["mirror"].marks(), f"the pinned {mark} is gone"
        if all(each.mirror_keep == "a bare path" for each in [*jobs, *([self.held.job] if self.held else [])]):
            for rule in self.mirror_rules:
                old, new = (
                    [each for each in before["mirror"].copies if each.is_intact and each.seems_intact],
                    self.views["mirror"].seeming(),
                )
                assert is_still_met(rule, old, new), f"promise 6: the mirror has lost what {rule} keeps"

    def note_rules(self, running, jobs):
        """The rules that the mirror has for certain."""
        for job in jobs:
            is_bare = job.mirror_keep == "a bare path"
            given = job.keep if is_bare else job.mirror_keep
            rules = set() if given == "left out" else set(given or [None])
            if len(jobs) == 1 and self.held is None and running.reported("closed") and job.saves:
                self.mirror_rules = self.mirror_rules | rules if is_bare else rules
            elif not is_bare:
                self.mirror_rules &= rules


def is_still_met(rule, old, new):
    def best(copies):
        return min((each.checkpoint.metrics["loss"] for each in copies if not each.checkpoint.has_nan), default=99)

    def marks_reached(copies, interval):
        return {each.checkpoint.step // interval for each in copies if not 0 < each.checkpoint.step < interval}

    if isinstance(rule, Best):
        return best(new) <= best(old)
    if isinstance(rule, Last):
        return True  # the promises on the furthest and on the newest cover it
    interval = 1 if rule is None else rule.interval
    return marks_reached(new, interval) >= marks_reached(old, interval)


@pytest.mark.parametrize("half", [0, 1])
@pytest.mark.parametrize("kind", ["disk", pytest.param("s3", marks=pytest.mark.s3)])
def test_the_promises_hold_after_every_operation(kind, half, make_place, one_s3_client, monkeypatch, torture, tally):
    monkeypatch.setattr(os, "fsync", lambda fd: None)  # nothing here cuts the power
    root, operations = make_place(kind), 25
    histories = {"disk": 100, "s3": 12}[kind] if torture else {"disk": 3, "s3": 1}[kind]
    for seed in range(half, 2 * histories, 2):
        world = World(Place(root / str(seed), root.options), seed)
        try:
            for _ in range(operations):
                world.act()
        except AssertionError as error:
            history = "\n".join(map(str, world.log[-12:]))
            raise AssertionError(f"{error}\nwith seed {seed}, after:\n{history}") from error
    tally("operations on a run in several places", histories * operations)
