"""Cut the power at every system call, and show that no sync can be spared."""

import os
import random
import re
import shutil
from contextlib import suppress

import pytest

from ckptkit import Last
from ckptkit.storage import local
from tests.places import Place
from tests.proofs import trainer_scenarios
from tests.proofs.disk import Disk, Killed, Sync, write_tree
from tests.proofs.scenarios import COMMANDS, RUN, SCENARIOS, Scenario, as_parameters, quietly, save, two_saves
from tests.support import ROOT, marked

AFTER_A_KILL = "a new writer after one that was killed"
# Syncs that the simulator cannot show: another machine's, and those beside writes that the caller or Trainer made.
OUT_OF_REACH = [
    ("ckptkit/engine/saving/files.py", "sync_dir"),
    ("ckptkit/ranks/copy_team.py", "sync_dir"),
    ("ckptkit/ranks/node_team.py", "sync_dir"),
    ("ckptkit/dropin.py", "system.fsync"),
    ("ckptkit/integrations/trainer/guard.py", "sync_dir"),
]
ALL = SCENARIOS | COMMANDS | trainer_scenarios.SCENARIOS | trainer_scenarios.COMMANDS


@pytest.fixture(autouse=True)
def no_real_syncs(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda fd: None)


def record(name, root, *, with_trials=False):
    """The trials of the file system multiply the states that a cut can leave, so most recordings run them earlier."""
    root.mkdir()
    abilities = local.find_abilities(str(root.parent), root.stat().st_dev)
    place, scenario = Place(str(root)), ALL.get(name, Scenario(two_saves, None, 2))
    scenario.prepare(place)
    disk = Disk(root)
    disk.acknowledge(scenario.acknowledged_before)
    with disk.recording(), quietly(), pytest.MonkeyPatch.context() as patch:
        if not with_trials:
            patch.setattr(local, "find_abilities", lambda directory, device: abilities)
        if name == AFTER_A_KILL:
            disk.kill_before = lambda sync: (root / RUN / "step-00000003/manifest.json").exists()
            with suppress(Killed):
                save(place, 3, 3)
            disk.restart()
            with place.manager(RUN, keep=Last(1)) as manager:  # step 3 is now the only way back
                manager.restore(marked(0))
                manager.save(4, marked(4), weights_only=True)
        else:
            disk.acknowledge(scenario.action(place))
    return disk, scenario


def check(scenario, files, acknowledged, root):
    write_tree(root, files)
    try:
        scenario.check(Place(str(root)), acknowledged)
    finally:
        shutil.rmtree(root)


@pytest.mark.parametrize("name", as_parameters([*ALL, AFTER_A_KILL]))
def test_a_cut_at_any_call(tmp_path, name, torture, tally):
    disk, scenario = record(name, tmp_path / "disk", with_trials=torture or name == "a first save")
    cuts = list(disk.cuts(random.Random(0), 512 if torture else 4))
    if scenario.is_long and not torture:
        cuts = random.Random(0).sample(cuts, 60)
    for files, acknowledged in cuts:
        check(scenario, files, acknowledged, tmp_path / "after")
    assert len(cuts) > (2 if name in ("pin", "repair", "seal --force") else 10)
    tally("states after a simulated power cut", len(cuts))


def sync_sites():
    for path in sorted((ROOT / "ckptkit").rglob("*.py")):
        text, name = path.read_text(), str(path.relative_to(ROOT))
        # The one inside sync_dir is left out with each of its callers.
        text = re.sub(
            r"def sync_dir.*?(?=\n    def )", lambda match: "\n" * match[0].count("\n"), text, flags=re.DOTALL
        )
        for number, line in enumerate(text.splitlines(), 1):
            if (call := re.search(r"(?<=storage\.)sync_dir|system\.fsync", line)) and (
                name,
                call[0],
            ) not in OUT_OF_REACH:
                yield f"{name}:{number}"


def test_leaving_out_any_one_sync_breaks_the_rule(tmp_path, tally):
    names = ["a first save", AFTER_A_KILL, "the drop-in with backups", "thinning", "a fine-tune with extras"]
    names += ["a fresh start after rm -r", *COMMANDS, "a roll-back under Trainer", *trainer_scenarios.COMMANDS]
    recordings, sites = [record(name, tmp_path / name) for name in names], list(sync_sites())

    def is_missed(site):
        for disk, scenario in recordings:
            if any(isinstance(event, Sync) and event.site == site for event in disk.log):
                usual = list(disk.cuts(random.Random(0), 4))
                for cut in disk.cuts(random.Random(0), 4, without=site):
                    try:
                        cut in usual or check(scenario, *cut, tmp_path / "after")
                    except Exception:
                        return True
        return False

    assert len(sites) >= 12 and [site for site in sites if not is_missed(site)] == []
    tally("syncs shown to be needed", len(sites))
