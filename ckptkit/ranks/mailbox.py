"""JSON messages in the job's Store.

Never the group's collectives: those would have to be ordered with the training's own, and a group is
dead after one timeout.
"""

import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from zlib_ng import zlib_ng

from ckptkit.errors import CheckpointError
from ckptkit.ranks.messages import dump, parse
from ckptkit.storage.thread_locks import cached_property

# A request beyond 8 MiB breaks a TCPStore's client for good.
_MAX_REQUEST = 4 << 20
_COUNT_BYTES = 2
_SECONDS_BETWEEN_QUESTIONS = 1.0


class StoreLostError(CheckpointError):
    """The Store does not answer."""


class Mailbox:
    def __init__(self, store: Any, timeout: float) -> None:
        self.origin = store
        self._timeout = timedelta(seconds=timeout)
        self._idle_clients: list[Any] = []
        """Each wait takes one for itself, since a blocking wait stalls every other thread that uses the same client."""

    @cached_property
    def _client(self) -> Any:
        return self._connect()

    def put(self, messages: Mapping[str, Any]) -> None:
        """A long message goes in parts, with its own key last."""
        keys: list[str] = []
        values: list[bytes] = []
        size = 0
        packed: dict[int, list[bytes]] = {}
        with self._reaching_store():
            for key, message in messages.items():
                parts = packed.get(id(message)) or packed.setdefault(id(message), _pack(message))
                for index in reversed(range(len(parts))):
                    if size + len(parts[index]) > _MAX_REQUEST + _COUNT_BYTES:
                        self._client.multi_set(keys, values)
                        keys, values, size = [], [], 0
                    keys.append(_key(key, index))
                    values.append(parts[index])
                    size += len(parts[index])
            self._client.multi_set(keys, values)

    def get(self, keys: Sequence[str]) -> list[Any]:
        """Messages that are known to be there."""
        messages = []
        with self._reaching_store():
            firsts = self._client.multi_get([_key(key) for key in keys]) if keys else []
            for key, first in zip(keys, firsts, strict=True):
                rest = [_key(key, index) for index in range(1, int.from_bytes(first[:_COUNT_BYTES], "little"))]
                data = b"".join([first[_COUNT_BYTES:], *map(self._client.get, rest)])
                for part in rest:  # only one rank ever reads a long message
                    self._client.delete_key(part)
                messages.append(parse(zlib_ng.decompress(data)))
        return messages

    def has(self, key: str) -> bool:
        with self._reaching_store():
            return bool(self._client.check([_key(key)]))

    def add(self, key: str, amount: int) -> int:
        with self._reaching_store():
            return int(self._client.add(_key(key), amount))

    def delete(self, *keys: str) -> None:
        with self._reaching_store():
            for key in keys:
                self._client.delete_key(_key(key))

    def wait(self, keys: Sequence[str], seconds: float, gives_up: Callable[[], bool] | None = None) -> bool:
        """Whether they all arrived in time, and before `gives_up` said so. That is asked every second."""
        seconds, started = max(seconds, 0.01), time.monotonic()
        finished, failures = threading.Event(), list[RuntimeError]()

        def block() -> None:
            try:
                client.wait([_key(key) for key in keys], timedelta(seconds=seconds))
            except RuntimeError as error:
                failures.append(error)
            finally:
                self._idle_clients.append(client)
                finished.set()

        with self._reaching_store():
            try:
                client = self._idle_clients.pop()
            except IndexError:
                client = self._connect()
            if client is self.origin:  # the training uses it too, so it must not be blocked
                return self._poll(keys, started + seconds, gives_up)
            if gives_up is None and threading.current_thread() is not threading.main_thread():
                block()
            else:
                _start_or_run(block)  # on another thread, since a wait in C++ is deaf to Ctrl-C
                while not finished.wait(_SECONDS_BETWEEN_QUESTIONS):
                    if gives_up is not None and gives_up():
                        return False
            # Each kind of Store reports a timeout in its own way; only a timeout takes that long.
            if failures and time.monotonic() - started < seconds / 2:
                raise failures[0]
        return not failures

    def _poll(self, keys: Sequence[str], deadline: float, gives_up: Callable[[], bool] | None) -> bool:
        pause, first_question = 0.0002, time.monotonic() + _SECONDS_BETWEEN_QUESTIONS
        while not self._client.check([_key(key) for key in keys]):
            if (now := time.monotonic()) >= deadline or (now >= first_question and gives_up and gives_up()):
                return False
            time.sleep(pause := min(2 * pause, 0.02))
        return True

    def _connect(self) -> Any:
        try:
            client = self.origin.clone()
        except (AttributeError, NotImplementedError):  # an older torch, or a Store written in Python
            return self.origin
        client.set_timeout(self._timeout)
        return client

    @contextmanager
    def _reaching_store(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise StoreLostError(str(error)) from error


def _start_or_run(work: Callable[[], None]) -> None:
    try:
        threading.Thread(target=work, name="ckptkit-wait", daemon=True).start()
    except RuntimeError:  # the interpreter is shutting down
        work()


def _key(key: str, part: int = 0) -> str:
    return f"ckptkit/{key}" + (f"+{part}" if part else "")


def _pack(message: Any) -> list[bytes]:
    data = zlib_ng.compress(dump(message), 1)
    parts = [data[start : start + _MAX_REQUEST] for start in range(0, len(data), _MAX_REQUEST)]
    return [len(parts).to_bytes(_COUNT_BYTES, "little") + parts[0], *parts[1:]]
