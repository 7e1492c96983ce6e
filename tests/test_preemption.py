"""A real run that is stopped again and again ends like one that never was."""

import os
import random
import signal
import time
from contextlib import suppress

import pytest
import torch.distributed as dist

import ckptkit
from tests import stopped_job
from tests.ranks import fork_server
from tests.stopped_job import BATCHES_PER_EPOCH, TOTAL
from tests.support import tree_of


def attempt(directory, size, seed, persistent, stop_in=None, number=None, delay=0.0, victim=0):
    """Run until `stop_in` has begun, and signal a whole process group. Returns the steps begun and the exit codes."""
    context, store = fork_server(), dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    pipes, processes, begun = [], [], []
    for rank in range(size):
        ours, theirs = context.Pipe()
        arguments = (directory, rank, size, store.port, seed, persistent, theirs)
        processes.append(context.Process(target=stopped_job.main, args=arguments))
        processes[-1].start()
        theirs.close()
        pipes.append(ours)
    try:
        with suppress(EOFError, ConnectionError):
            while True:
                assert all(pipe.poll(60) for pipe in pipes), "a rank hangs"
                (step,) = {pipe.recv() for pipe in pipes}
                begun.append(step)
                for pipe in pipes:
                    pipe.send(None)
                if step == stop_in:
                    time.sleep(delay)
                    for process in processes if number == signal.SIGKILL else [processes[victim]]:
                        os.killpg(process.pid, number)
        for process in processes:
            process.join(100)
        return begun, [process.exitcode for process in processes]
    finally:
        for process in processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def final_files(directory):
    path = ckptkit.CheckpointManager(directory).checkpoints()[-1].path
    assert path.endswith(f"step-{TOTAL:08d}")
    return {name: data for name, data in tree_of(path).items() if name != "manifest.json"}


@pytest.mark.parametrize(("size", "persistent"), [(1, False), (1, True), (2, False)])
@pytest.mark.slow
def test_a_run_that_is_stopped_again_and_again_ends_bit_for_bit_the_same(tmp_path, size, persistent):
    assert attempt(tmp_path / "straight", size, 0, persistent) == (list(range(1, TOTAL + 1)), [0] * size)
    chance, run, saved = random.Random(size + persistent), tmp_path / "stopped", 0
    signals = [signal.SIGTERM, signal.SIGKILL] * 4 + [signal.SIGUSR1, signal.SIGINT]
    for number, sent in enumerate(signals):
        step = saved + chance.randint(1, 5)
        step += (-step % BATCHES_PER_EPOCH + number % 3) if number < 6 else 0  # at and around an epoch's end
        delay, victim = chance.uniform(0, 0.01), chance.randrange(size)
        begun, codes = attempt(run, size, 7 * number, persistent, step, sent, delay, victim)
        assert begun[0] == saved + 1
        report = ckptkit.verify(run)
        saved = report.resume_from.step
        if sent == signal.SIGKILL:
            assert codes[0] == -sent and report.ok
        else:
            assert codes == [128 + sent] * size and saved == begun[-1] <= step + 2
    assert attempt(run, size, 99, persistent)[1] == [0] * size
    assert final_files(run) == final_files(tmp_path / "straight")
    assert attempt(run, size, 99, persistent) == ([], [0] * size)
