"""Any sequence of saves, damage, pruning, roll-backs and restarts keeps a way back."""

import shutil
import tempfile
import warnings
from pathlib import Path

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import ckptkit
from ckptkit import Best, CheckpointManager, CheckpointWarning, Every, Last
from tests.support import flip_bit, marked, overwritten, tree_of, with_nan

RULES = st.one_of(
    st.builds(Last, st.integers(1, 3), weights_only=st.booleans()),
    st.builds(Every, st.integers(2, 6), weights_only=st.booleans()),
    st.builds(Best, st.just("loss"), st.just("min"), weights_only=st.booleans()),
)


class History(RuleBasedStateMachine):
    """The model knows which save each directory holds, and which it damaged. It has no idea of rounds."""

    @initialize(keep=st.lists(RULES, min_size=1, max_size=3))
    def start(self, keep):
        self.directory, self.keep = Path(tempfile.mkdtemp()), keep
        self.manager = CheckpointManager(self.directory, keep=keep)
        self.step = self.saves = 0
        self.state, self.marks = marked(0), {}
        self.good = set()
        self.damaged = {}
        self.last_good = None
        self.stranded = False

    def teardown(self):
        if hasattr(self, "manager"):
            self.manager.close()
            shutil.rmtree(self.directory)

    def good_ones(self):
        return {path for path in self.good - self.damaged.keys() if Path(path, "state.json").exists()}

    @precondition(lambda self: not self.stranded)
    @rule(advance=st.integers(0, 3), kind=st.sampled_from(["good", "good", "nan", "weights"]), loss=st.integers(0, 5))
    def save(self, advance, kind, loss):
        self.step, self.saves, had_a_way_back = self.step + advance, self.saves + 1, bool(self.good_ones())
        state = overwritten(self.state, (with_nan if kind == "nan" else marked)(self.saves))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*has NaN")
            path = self.manager.save(self.step, state, metrics={"loss": loss}, weights_only=kind == "weights").path
        self.marks[path] = self.saves
        self.good.discard(path)
        if kind == "good":
            self.good.add(path)
            self.last_good = path
        assert Path(path, "manifest.json").exists()
        # Damage that nobody has looked for can't be known; anything else must leave a way back.
        if had_a_way_back and self.last_good not in self.damaged:
            assert self.good_ones()

    @precondition(lambda self: any(self.directory.glob("step-*")))
    @rule(data=st.data(), how=st.sampled_from([flip_bit, Path.unlink]))
    def damage(self, data, how):
        directory = data.draw(st.sampled_from(sorted(self.directory.glob("step-*"))))
        if str(directory) not in self.damaged:
            how(data.draw(st.sampled_from(sorted(directory.glob("[a-z]*")))))
            self.damaged[str(directory)] = None

    @rule()
    def restart(self):
        self.manager = CheckpointManager(self.directory, keep=self.keep)
        state = self.state = marked(0)
        anything_there = any(self.directory.glob("step-*"))
        predicted = ckptkit.verify(self.directory).resume_from if anything_there else None
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", CheckpointWarning)
            if anything_there and predicted is None:
                with pytest.raises((ckptkit.CorruptCheckpointError, ckptkit.NoCheckpointError)):
                    self.manager.restore(state)
                assert not self.good_ones()
                self.stranded = True
                return
            restored = self.manager.restore(state)
        assert (restored and restored.path) == (predicted and predicted.path)
        if restored:
            assert state["mark"] == state["extra"][0] == state["model"]["w"][0] == self.marks[restored.path]
            assert (restored.path in self.good_ones()) == bool(self.good_ones())
            newest = max(self.marks, key=self.marks.get)
            assert newest not in self.good_ones() or restored.path == newest
            self.step, self.last_good = restored.step, restored.path
        self.note_known_damage()

    @precondition(lambda self: self.good_ones())
    @rule(data=st.data())
    def roll_back(self, data):
        path = data.draw(st.sampled_from(sorted(self.good_ones())))
        checkpoint = next(each for each in self.manager.checkpoints() if each.path == path)
        state = self.state
        self.step, self.last_good = self.manager.restore(state, checkpoint).step, path
        assert state["mark"] == self.marks[path]

    def note_known_damage(self):
        listed = {checkpoint.path for checkpoint in self.manager.checkpoints()}
        for path in self.damaged.keys() - listed:
            if Path(path).exists():
                self.damaged[path] = tree_of(path)

    @invariant()
    def verify_finds_the_damage_and_known_damage_is_left_alone(self):
        for path, contents in list(self.damaged.items()):
            if contents is not None:
                assert tree_of(path) == contents
            elif not Path(path).exists() or (Path(path, ".thinned").exists() and ckptkit.verify(path).ok):
                del self.damaged[path]  # a flipped bit that was pruned before anyone looked
        if any(self.directory.glob("step-*")):
            report = ckptkit.verify(self.directory)
            assert {item.path for item in report.items if item.status != "ok"} == set(self.damaged)


TestHistory = History.TestCase
TestHistory.settings = settings(max_examples=100, phases=[Phase.generate], stateful_step_count=25)
