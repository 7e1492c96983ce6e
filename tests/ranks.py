"""Running a function on several real processes, joined by gloo over loopback."""

import faulthandler
import multiprocessing
import os
import pickle
import signal
import sys
import traceback
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist

import ckptkit
from tests import poison  # noqa: F401

_PRELOADED = ["torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor.parallel", "ckptkit.manager"]
# A TCPStore asks DNS for the name of the loopback address at each connection, which can take seconds.
NO_NAME_LOOKUPS = {"RES_OPTIONS": "attempts:0"}


TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


def fork_server():
    """Its processes start at once, since it has already imported torch."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    return context


def on_ranks(size, function, *arguments, hosted_by_rank_0=False):
    """Each rank's result; None for one that died. A rank's exception fails the test."""
    context = fork_server()
    rendezvous = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    pipes = [context.Pipe(duplex=False) for _ in range(size)]
    processes = [
        context.Process(
            target=_main, args=(rank, size, rendezvous.port, hosted_by_rank_0, pipe[1], function, arguments)
        )
        for rank, pipe in enumerate(pipes)
    ]
    results = []
    try:
        for process, (_, sender) in zip(processes, pipes, strict=True):
            process.start()
            sender.close()
        for rank, (receiver, _) in enumerate(pipes):
            assert receiver.poll(120), f"rank {rank} hangs"
            try:
                failure, result = pickle.loads(receiver.recv_bytes())
            except EOFError:
                failure, result = None, None
            results.append((failure and f"rank {rank}: {failure}", result))
    finally:
        for process in processes:
            process.kill()
            process.join()
    failures = [failure for failure, _ in results if failure]
    assert not failures, "\n".join(failures)
    return [result for _, result in results]


def _main(rank, size, port, hosted_by_rank_0, sender, function, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
    os.environ.update(NO_NAME_LOOKUPS)
    faulthandler.enable(sys.__stderr__)
    torch.set_num_threads(1)
    warnings.simplefilter("error", ckptkit.CheckpointWarning)
    store = dist.TCPStore("127.0.0.1", port)
    if hosted_by_rank_0 and rank == 0:
        rendezvous, store = store, dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        rendezvous.set("port", str(store.port))
    elif hosted_by_rank_0:
        store = dist.TCPStore("127.0.0.1", int(store.get("port")))
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=40))
    try:
        outcome = None, function(rank, *arguments)
    except BaseException:
        outcome = traceback.format_exc(), None
    sender.send_bytes(pickle.dumps(outcome))
    signal.pause()  # a rank that left early would break the others' last collective
