"""A directory on any backend, with its files reached through fsspec alone."""

import os

import fsspec

import ckptkit
from ckptkit.storage import locate


class Place:
    def __init__(self, root, options=None, kind=None):
        self.root, self.options, self.kind = root, options, kind
        self.fs = fsspec.core.url_to_fs(root, use_listings_cache=False, **options or {})[0]
        self.is_local = "://" not in root
        self.storage = locate(root, options)[0]

    def __truediv__(self, name):
        path = f"{self.root}/{name}"
        return path.replace("/", os.sep) if self.is_local else path

    def manager(self, name="run", **options):
        return ckptkit.CheckpointManager(self / name, storage_options=self.options, **options)

    def verify(self, name="run"):
        return ckptkit.verify(self / name, storage_options=self.options)

    def save(self, value, name, **options):
        ckptkit.save(value, self / name, storage_options=self.options, **options)

    def load(self, name, **options):
        return ckptkit.load(self / name, storage_options=self.options, **options)

    def names(self, directory="run"):
        """Of every file below it, but for a run's own records."""
        start = len(self.fs._strip_protocol(self / directory)) + 1
        found = (path for path in self.fs.find(self / directory) if "/.reserved/" not in path)
        return sorted(path[start:] for path in found if not path.endswith(("/.lock", "/.run.json")))

    def steps(self, directory="run"):
        return sorted({name.partition("/")[0] for name in self.names(directory)})

    def read(self, name):
        return self.fs.cat_file(self / name)

    def write(self, name, data):
        if self.is_local:
            os.makedirs(os.path.dirname(self / name), exist_ok=True)
        self.fs.pipe_file(self / name, bytes(data))

    def remove(self, name):
        self.fs.rm_file(self / name)

    def flip_bit(self, name, offset=-1):
        data = bytearray(self.read(name))
        data[offset] ^= 1
        self.write(name, data)

    def files(self, directory="run"):
        return {name: self.read(f"{directory}/{name}") for name in self.names(directory)}

    def fill(self, directory, files):
        for name, data in files.items():
            self.write(f"{directory}/{name}", data)
