"""What is going on when the fault comes, and the rule that must hold after it."""

import os
import warnings
from collections.abc import Callable
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import save as safetensors_bytes

import ckptkit
from ckptkit import Last
from tests.support import assert_same, command, marked, overwritten, tree_of

RUN, MIRROR, FILE = "new/run", "far/run", "dir/model.pt"


def save(place, step, version, **options):
    """Later saves have higher versions, also of one step."""
    with place.manager(RUN, **options) as manager:
        manager.restore(state := marked(0))
        manager.save(step, overwritten(state, marked(version)))
        return version


@contextmanager
def quietly():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ckptkit.CheckpointWarning)
        yield


def as_parameters(names):
    """The scenarios' names for `parametrize`. `make test` has time for two, and `make test-slow` takes the others."""
    quick = ("a save that prunes", "the drop-in with backups")
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


@dataclass
class Scenario:
    """`action` returns the version that it has had acknowledged."""

    prepare: Callable
    action: Callable
    acknowledged_before: int = 0
    damaged: tuple[str, ...] = ()
    is_long = False
    """Whether the quick form of a proof takes only a sample of its faults."""

    def check(self, place, acknowledged):
        version = self._restored(place)
        assert version >= acknowledged, f"version {acknowledged} was acknowledged, and a restore gives {version}"
        self._check_no_new_damage(place)
        with quietly():
            self.recover(place, 9)
        assert self._restored(place) == 9
        self._check_no_litter(place)

    def recover(self, place, version=8):
        return save(place, version, version, keep=Last(1))

    def _restored(self, place, run=RUN, **options):
        state = marked(0)
        with quietly():
            place.manager(run, **options).restore(state, rng=False)
        assert_same(state, marked(state["mark"]))
        return state["mark"]

    def _check_no_new_damage(self, place, run=RUN):
        if place.names(run):
            try:
                items = place.verify(run).items
            except ckptkit.NoCheckpointError:
                items = ()
            faulty = tuple(item.path.rpartition("/")[2] for item in items if item.status in ("damaged", "unreadable"))
            assert faulty == self.damaged, f"{faulty} look damaged"

    def _check_no_litter(self, place, run=RUN):
        # A damaged one may be rotated out, if the fault took the note that says so.
        left = [name for name in place.steps(run) if name not in self.damaged]
        # A trial's file that a cut has left in the run's own directory can't be told from a live process's.
        assert [name[:13] for name in left if not name.startswith(".trial.")] == ["step-00000009"]


class DropIn(Scenario):
    def recover(self, place, version=8):
        place.save(marked(version), FILE, backups=2)
        return version

    def _restored(self, place):
        loaded = place.load(FILE)
        assert_same(loaded, marked(loaded["mark"]))
        return loaded["mark"]

    def _check_no_new_damage(self, place):
        versions = {place.load(f"dir/{name}")["mark"] for name in place.names("dir") if not name.endswith(".tmp")}
        assert {3: 2, 4: 3}.get(max(versions), min(versions)) in versions, "the last version has no backup"

    def _check_no_litter(self, place):
        assert len([name for name in place.names("dir") if not name.endswith(".tmp")]) == 3


THINNING = [Last(1), Last(2, weights_only=True)]


def two_saves(place, keep=None):
    for step in (1, 2):
        save(place, step, step, keep=keep)


def with_leftovers(place):
    """A save that stopped early, one that committed and kept its marker, and a thinning that stopped."""
    two_saves(place)
    place.write(f"{RUN}/step-00000001/.thinned", b"")
    place.write(f"{RUN}/step-00000002/.incomplete", b"token")
    for name in (".incomplete", "model.safetensors", "state.json"):
        place.write(f"{RUN}/step-00000004/{name}", b"partial")


def emptied(place):
    two_saves(place)
    for step in place.steps(RUN):
        place.fs.rm(place / f"{RUN}/{step}", recursive=True)


def with_damage(place):
    two_saves(place)
    place.flip_bit(f"{RUN}/step-00000002/state.safetensors")


def with_backups(place):
    place.write("dir/.model.pt.backup-1", b"")
    for version in (1, 2, 3):
        place.save(marked(version), FILE, backups=2)


def replace_file(place):
    place.save(marked(4), FILE, backups=2)
    return 4


class Mirrored(Scenario):
    """A version counts as acknowledged once it is in the mirror."""

    is_long = True

    def check(self, place, acknowledged):
        # The machine is lost; or it is not, and the job is requeued on it, with the directory as it was.
        assert self._restored(place, "another machine", mirror=place / MIRROR) >= acknowledged
        assert self._restored(place, mirror=place / MIRROR) >= acknowledged
        for run in (RUN, MIRROR):
            self._check_no_new_damage(place, run)
        with quietly():
            self.recover(place, 9)
        for run in (RUN, MIRROR):
            assert self._restored(place, run) == 9
            self._check_no_litter(place, run)

    def recover(self, place, version=8):
        return save_to_both(place, version, keep=Last(1))


def save_to_both(place, step, run=RUN, **options):
    with place.manager(run, mirror=place / MIRROR, **options) as manager:
        manager.restore(state := marked(0))
        manager.save(step, overwritten(state, marked(step)))
    return step


def with_a_stale_directory(place):
    save_to_both(place, 1)
    save_to_both(place, 2, "second machine")


class FineTuning(Scenario):
    """Each checkpoint has extras, and leaves a frozen tensor to a shared copy. Each version has another base."""

    is_long = True

    def recover(self, place, version=8):
        return fine_tune(place, version)

    def _restored(self, place):
        state = tuning_state(0)
        with quietly():
            restored = place.manager(RUN).restore(state, rng=False)
        assert state["model"].obj.weight.item() == state["mark"]
        if restored and "its extras" not in place.verify(RUN).resume_from.note:
            return state["mark"]
        assert not restored, "its extras are damaged"
        return 0

    def _check_no_litter(self, place):
        assert sorted(name[:6] for name in place.steps(RUN)) == ["frozen", "step-0"], place.names(RUN)


def tuning_state(version):
    model = torch.nn.Linear(1, 1)
    model.weight.requires_grad_(False).fill_(version)
    return {"model": ckptkit.Trainable(model), "mark": version}


def write_extras(folder):
    os.mkdir(f"{folder}/inner")
    Path(folder, "inner/config.json").write_text("{}")


def fine_tune(place, version):
    with place.manager(RUN, keep=Last(1), extras=write_extras) as manager:
        manager.restore(state := tuning_state(0))
        state["model"].obj.weight.fill_(state.update(mark=version) or version)
        return manager.save(version, state).step


class WithTools(Scenario):
    """Most of the state lies in the files of two tools. Thinning keeps those of one."""

    is_long = True

    def recover(self, place, version=8):
        return save_with_tools(place, version, Last(1))

    def _restored(self, place):
        state, loaded = tools_state(0)
        with quietly():
            place.manager(RUN).restore(state, rng=False)
        assert loaded == [files_of_version(state["mark"])] * 2 * bool(state["mark"])
        return state["mark"]

    def _check_no_litter(self, place):
        assert place.steps(RUN) == [name for name in place.steps(RUN) if name.startswith("step-00000009")][:1]


def files_of_version(version):
    return {"latest": b"%d" % version, "inner": None, "inner/rank0": b"%d" % version * 600}


def write_unsynced(folder, files):
    """As another tool would, and by calls that the simulated disk sees. None stands for a subfolder."""
    for name, data in files.items():
        if data is None:
            os.mkdir(f"{folder}/{name}")
        else:
            fd = os.open(f"{folder}/{name}", os.O_WRONLY | os.O_CREAT, 0o644)
            os.pwrite(fd, data, 0)
            os.close(fd)


def tools_state(version):
    def write(folder):
        write_unsynced(folder, files_of_version(state["mark"]))

    loaded = []
    tools = {name: ckptkit.Files(write, lambda folder: loaded.append(tree_of(folder))) for name in ("model", "rest")}
    state = {**tools, "mark": version}
    return state, loaded


def save_with_tools(place, version, keep=THINNING):
    with place.manager(RUN, keep=keep) as manager:
        manager.restore(state := tools_state(0)[0])
        state["mark"] = version
        return manager.save(version, state).step


SCENARIOS = {
    "a save of other tools' files": WithTools(
        lambda place: [save_with_tools(place, version) for version in (1, 2)],
        lambda place: save_with_tools(place, 3),
        2,
    ),
    "a save to two places": Mirrored(
        lambda place: save_to_both(place, 1), lambda place: save_to_both(place, 2, keep=Last(1)), 1
    ),
    "a requeue on a stale directory": Mirrored(
        with_a_stale_directory, lambda place: save_to_both(place, 3, keep=Last(1)), 2
    ),
    "a fine-tune with extras": FineTuning(lambda place: fine_tune(place, 1), lambda place: fine_tune(place, 2), 1),
    "a first save": Scenario(lambda place: None, lambda place: save(place, 1, 1)),
    "a fresh start after rm -r": Scenario(emptied, lambda place: save(place, 1, 1)),
    "a save that prunes": Scenario(two_saves, lambda place: save(place, 3, 3, keep=Last(1)), 2),
    "a second save of a step": Scenario(two_saves, lambda place: save(place, 2, 3), 2),
    "thinning": Scenario(lambda place: two_saves(place, THINNING), lambda place: save(place, 3, 3, keep=THINNING), 2),
    "sweeping leftovers": Scenario(with_leftovers, lambda place: save(place, 3, 3), 2),
    "a restore that falls back": Scenario(with_damage, lambda place: save(place, 2, 3), 1, ("step-00000002",)),
    "the drop-in with backups": DropIn(with_backups, replace_file, 3),
}


class Sealing(Scenario):
    def check(self, place, acknowledged):
        if acknowledged:
            assert [(item.status, item.note) for item in place.verify("new").items] == [("ok", "sealed")]


def write_and_seal(place):
    os.makedirs(place / "new/folder")
    weights = safetensors_bytes(marked(1)["model"])
    write_unsynced(
        place / "new/folder", {"model.safetensors": weights, "inner": None, "inner/more.safetensors": weights}
    )
    return int(command("seal", place / "new/folder")[0] == 0)


class Exporting(Scenario):
    def check(self, place, acknowledged):
        """While one export replaces another there may be none, but never a mixture."""
        if acknowledged > 1 or "model.safetensors.index.json" in place.names("release"):
            (version,) = {tensor.item() for tensor in ckptkit.load_weights(place / "release").values()}
            assert version >= acknowledged


def export(place, version):
    place.save({name: torch.tensor([version]) for name in "ab"}, "model.pt")
    return version * (command("export", place / "model.pt", place / "release", "--max-shard-size=8", "--force")[0] == 0)


class Pinning(Scenario):
    def check(self, place, acknowledged):
        assert place.manager(RUN).checkpoints()[0].pinned or not acknowledged


class Completing(Scenario):
    def check(self, place, acknowledged):
        """A weights-only copy is being given the rest of its files."""
        (item,) = place.verify(MIRROR).items
        assert item.status == "ok" and not (acknowledged and item.checkpoint.weights_only)


def copy(place, *options):
    return int(command("copy", place / RUN, place / MIRROR, "--step=2", *options)[0] == 0)


class Mending(Scenario):
    def check(self, place, acknowledged):
        assert place.verify(MIRROR).ok and (place.verify(RUN).ok or not acknowledged)


def with_a_damaged_copy(place):
    save_to_both(place, 1)
    place.flip_bit(f"{RUN}/step-00000001/state.json")


class Following(Scenario):
    def check(self, place, acknowledged):
        """Step 1 was finished before, and step 2 is being scored."""
        assert place.manager(RUN).checkpoints()[1].metrics == {"score": 2} or not acknowledged
        assert follow(place) in ([], [2])


def follow(place):
    manager, seen = place.manager(RUN), []
    with suppress(TimeoutError):
        for checkpoint in manager.follow(timeout=0):
            manager.add_metrics(checkpoint, {"score": checkpoint.step})
            seen.append(checkpoint.step)
    return seen


def with_a_follower(place):
    save(place, 1, 1), follow(place), save(place, 2, 2)


COMMANDS = {
    "a follower": Following(with_a_follower, lambda place: len(follow(place))),
    "repair": Mending(with_a_damaged_copy, lambda place: int(command("repair", place / RUN, place / MIRROR)[0] == 0)),
    "pin": Pinning(two_saves, lambda place: int(command("pin", place / RUN, "--step=1")[0] == 0)),
    "copy": Completing(lambda place: (two_saves(place), copy(place, "--weights-only")), copy),
    "seal": Sealing(lambda place: None, write_and_seal),
    "export": Exporting(lambda place: export(place, 1), lambda place: export(place, 2), 1),
}
