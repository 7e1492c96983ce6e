"""A background save and the training loop wait for messages at the same time."""

import threading

import torch.distributed as dist

from ckptkit.ranks.mailbox import Mailbox


class Client:
    """A connection to a store. Like TCPStore's, it serves one wait at a time."""

    def __init__(self, store, is_waiting):
        self._store, self._is_waiting, self._turn = store, is_waiting, threading.Lock()

    def __getattr__(self, name):
        return getattr(self._store, name)

    def clone(self):
        return Client(self._store, self._is_waiting)

    def wait(self, keys, timeout):
        if not self._turn.acquire(blocking=False):
            raise RuntimeError("this wait would queue behind another")
        self._is_waiting.set()
        self._store.wait(keys, timeout)
        self._turn.release()


def test_one_threads_wait_holds_up_no_other():
    mailbox = Mailbox(Client(dist.HashStore(), is_waiting := threading.Event()), 60)
    mailbox.put({"early": 1})
    (other := threading.Thread(target=mailbox.wait, args=(["late"], 60))).start()
    try:
        assert is_waiting.wait(60) and mailbox.wait(["early"], 60)
    finally:
        mailbox.put({"late": 1})
        other.join()
