"""A disk that loses power, simulated underneath the local backend.

It records the system calls that a program makes below one directory, while they really happen. After a
cut, a change is there for certain only if an fsync of that very file or directory followed it. Any other
change may be kept or lost, whatever happens to its neighbours, and a write may be torn.
"""

import builtins
import io
import itertools
import os
import stat
import traceback
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support import ROOT

SECTOR = 512
KEPT, LOST, TORN = "kept", "lost", "torn"


class Write(NamedTuple):
    node: int
    offset: int
    data: bytes


class Naming(NamedTuple):
    """One atomic change to one directory or two: by directory and name, the new node or None."""

    changes: dict


class Sync(NamedTuple):
    node: int
    site: str


class Acknowledgement(NamedTuple):
    version: int


class Killed(BaseException):
    pass


class Disk:
    """What is below `root` at the start counts as durable."""

    def __init__(self, root):
        self.root, self.log = Path(root), []
        self.kill_before = lambda event: False
        self._nodes, self._initial, self._is_dead = {}, [], False
        self._adopt(self.root)

    def acknowledge(self, version):
        self.log.append(Acknowledgement(version))

    def restart(self):
        """A new process, on the same page cache."""
        self._is_dead, self.kill_before = False, lambda event: False

    @contextmanager
    def recording(self):
        real = {name: getattr(os, name) for name in ("open", "pwrite", "replace", "remove", "mkdir", "rmdir", "link")}
        real_open, disk = builtins.open, self

        def creating(name):
            def call(path, *arguments, **options):
                is_new = self._is_ours(path) and not os.path.lexists(path)
                result = real[name](path, *arguments, **options)
                if is_new:
                    self._name(path, self._adopt(Path(path)))
                return result

            return call

        def naming(name, source_goes):
            def call(source, target=None, **options):
                if not self._is_ours(source):
                    real[name](*filter(None, (source, target)), **options)
                    return
                changes = {self._entry(source): None} if source_goes else {}
                if target is not None:
                    changes[self._entry(target)] = self._nodes[os.stat(source).st_ino]
                real[name](*filter(None, (source, target)))
                self.log.append(Naming(changes))

            return call

        def pwrite(fd, data, offset):
            count = real["pwrite"](fd, data, offset)
            self.log.append(Write(self._nodes[os.fstat(fd).st_ino], offset, bytes(data[:count])))
            return count

        def fsync(fd):
            # The innermost caller that is not a mere passer-on.
            frames = (
                each for each in reversed(traceback.extract_stack()[:-1]) if each.name not in ("sync_dir", "fsync")
            )
            frame = next(each for each in frames if each.filename != __file__)
            event = Sync(
                self._nodes.get(os.fstat(fd).st_ino), f"{Path(frame.filename).relative_to(ROOT)}:{frame.lineno}"
            )
            if self.kill_before(event):
                self._is_dead = True
                raise Killed
            self.log.append(event)

        class Marker(io.FileIO):
            def write(self, data):
                return pwrite(self.fileno(), data, 0)

        def open_file(path, mode="r", *arguments, **options):
            if mode == "xb" and disk._is_ours(path):
                return Marker(path, "x", opener=os.open)
            assert not (disk._is_ours(path) and set(mode) & set("wax+")), "a write that the simulator cannot see"
            return real_open(path, mode, *arguments, **options)

        replacements = {"open": creating("open"), "mkdir": creating("mkdir"), "pwrite": pwrite, "fsync": fsync}
        replacements |= {name: naming(name, name != "link") for name in ("replace", "remove", "rmdir", "link")}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(builtins, "open", open_file)
            for name, function in replacements.items():
                patch.setattr(os, name, self._while_alive(function))
            yield
        assert self._contents(self.log, {}) == read_tree(self.root), "the log misses a change"

    def cuts(self, chance, most, without=None):
        """What a cut at each point may leave, as (files, acknowledged version). `without` is a sync to leave out."""
        log = [event for event in self.log if not (isinstance(event, Sync) and event.site == without)]
        seen = set()
        for end in range(len(log) + 1):
            synced = {event.node: index for index, event in enumerate(log[:end]) if isinstance(event, Sync)}
            pending = {
                index: (KEPT, LOST, TORN) if isinstance(event, Write) else (KEPT, LOST)
                for index, event in enumerate(log[:end])
                if any(index > synced.get(node, -1) for node in _changed_by(event))
            }
            version = max((event.version for event in log[:end] if isinstance(event, Acknowledgement)), default=0)
            for fates in _fates(list(pending.values()), chance, most):
                files = self._contents(log[:end], dict(zip(pending, fates, strict=True)))
                if (key := hash((version, *files.items()))) not in seen:
                    seen.add(key)
                    yield files, version

    def _contents(self, log, fates):
        nodes = [each.copy() for each in self._initial]
        for index, event in enumerate(log):
            fate = fates.get(index, KEPT)
            if isinstance(event, Naming) and fate == KEPT:
                for (directory, name), node in event.changes.items():
                    nodes[directory][name] = node
            elif isinstance(event, Write) and fate != LOST:
                data = bytearray(event.data)
                for start in range(0, len(data), 2 * SECTOR) if fate == TORN else ():
                    data[start : start + SECTOR] = bytes(len(data[start : start + SECTOR]))
                nodes[event.node][len(nodes[event.node]) :] = bytes(max(0, event.offset - len(nodes[event.node])))
                nodes[event.node][event.offset : event.offset + len(data)] = data

        def walk(directory, prefix):
            for name, node in sorted(nodes[directory].items()):
                if node is not None and name != ".lock":
                    is_dir = isinstance(nodes[node], dict)
                    yield prefix + name, None if is_dir else bytes(nodes[node])
                    yield from walk(node, f"{prefix}{name}/") if is_dir else ()

        return dict(walk(0, ""))

    def _while_alive(self, function):
        def call(*arguments, **options):
            if self._is_dead:
                raise Killed
            return function(*arguments, **options)

        return call

    def _is_ours(self, path):
        return isinstance(path, str) and path.startswith(f"{self.root}/")

    def _adopt(self, path):
        status, node = path.stat(), len(self._initial)
        self._nodes[status.st_ino] = node
        self._initial.append({} if stat.S_ISDIR(status.st_mode) else bytearray(path.read_bytes()))
        for child in path.iterdir() if path.is_dir() else ():
            self._initial[node][child.name] = self._adopt(child)
        return node

    def _name(self, path, node):
        self.log.append(Naming({self._entry(path): node}))

    def _entry(self, path):
        return self._nodes[os.stat(os.path.dirname(path)).st_ino], os.path.basename(path)


def _changed_by(event):
    if isinstance(event, Naming):
        return [directory for directory, _ in event.changes]
    return [event.node] if isinstance(event, Write) else []


def read_tree(root):
    paths = (path for path in root.rglob("*") if path.name != ".lock")
    return {str(path.relative_to(root)): path.read_bytes() if path.is_file() else None for path in paths}


def write_tree(root, files):
    root.mkdir()
    for name, data in files.items():
        (root / name).mkdir() if data is None else (root / name).write_bytes(data)


def _fates(options, chance, most):
    """All combinations if they are few. Otherwise each change alone differs from the rest, and then chance decides."""
    if len(everything := list(itertools.islice(itertools.product(*options), most + 1))) <= most:
        yield from everything
        return
    for usual in (KEPT, LOST):
        for index, fates in enumerate(options):
            for fate in fates:
                yield [usual] * index + [fate] + [usual] * (len(options) - index - 1)
    for _ in range(most):
        yield [chance.choice(fates) for fates in options]
