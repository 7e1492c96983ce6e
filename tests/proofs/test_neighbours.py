"""Readers beside a writer, and a second writer."""

import os
import random
import signal
import threading
import timeit
from contextlib import suppress

import pytest

from ckptkit import CheckpointManager, DirectoryInUseError, Last
from tests.support import assert_same, marked, start_python


@pytest.mark.parametrize("keep", [Last(1), Last(3, weights_only=True)], ids=["deleting", "thinning"])
def test_readers_beside_a_pruning_writer_see_no_mixture_no_gap_and_no_damage(place, keep, torture, tally):
    writer, reader, seen, done = place.manager(keep=keep), place.manager(), [], threading.Event()
    writer.save(0, marked(0))
    # A store can't keep a deleted file open, so there some checkpoints must last longer than a restore does.
    restore_seconds = timeit.timeit(lambda: reader.restore(marked(-1), rng=False), number=1)

    def write():
        step = 0
        while not done.wait(0 if place.is_local else random.uniform(0, 4 * restore_seconds)):
            step = writer.save(step + 1, marked(step + 1)).step

    thread = threading.Thread(target=write)
    thread.start()
    try:
        while len(set(seen)) < (6 if place.options else 25) * (12 if torture else 1) and thread.is_alive():
            state = marked(-1)
            seen.append(reader.restore(state, rng=False).step)
            assert_same(state, marked(seen[-1]))
            assert reader.checkpoints() and place.verify().ok
        assert seen == sorted(seen) and thread.is_alive()
    finally:
        done.set()
        thread.join()
    tally("restores beside a writer", len(seen))


def test_a_second_process_is_refused_and_a_lock_dies_with_its_process_not_its_workers(run):
    code = """
        import os, sys, time, torch, ckptkit
        class Stuck(torch.utils.data.Dataset):
            def __len__(self):
                return 9
            def __getitem__(self, index):
                print(os.getpid(), flush=True)
                time.sleep(600)
        loader = ckptkit.ResumableLoader(torch.utils.data.DataLoader(Stuck(), num_workers=1))
        for step in ckptkit.CheckpointManager(sys.argv[1]).steps({}, 2, every=1, background=False):
            step == 2 and next(iter(loader))
    """
    with start_python(code, run) as process, CheckpointManager(run) as manager:
        worker = int(process.stdout.readline())
        try:
            assert manager.restore({}).step == 1
            with pytest.raises(DirectoryInUseError, match="another process"):
                manager.save(2, {})
            process.kill()
            process.wait()
            os.kill(worker, 0)  # still there
            manager.save(2, {})
        finally:
            process.kill()
            with suppress(ProcessLookupError):
                os.kill(worker, signal.SIGKILL)
