"""A FUSE file system in memory, with the rules that Mountpoint for S3 documents for ordinary buckets.

Usage: bucket_file_system.py [--allow-delete] DIRECTORY
"""

import errno
import os
import stat
import sys
from pathlib import Path

import mfusepy


def refuse(number):
    raise mfusepy.FuseOSError(number)


def calling_process():
    status = Path(f"/proc/{mfusepy.fuse_get_context()[2]}/status").read_text()
    return status.partition("Tgid:")[2].split()[0]


class Bucket(mfusepy.Operations):
    """A file is written once, in order, and is complete at its fsync or close. A directory lasts while it has files."""

    use_ns = True

    def __init__(self, allow_delete):
        self.allow_delete = allow_delete
        self.files, self.writers, self.new_directories = {}, {}, set()

    def init_with_config(self, connection, config):
        config.hard_remove = 1  # or libfuse would rename an open file in place of removing it
        config.entry_timeout = config.attr_timeout = 0

    def children(self, path):
        prefix = path.rstrip("/") + "/"
        below = (each for each in (*self.files, *self.new_directories) if each.startswith(prefix))
        return {each.removeprefix(prefix).partition("/")[0] for each in below}

    def getattr(self, path, fh=None):
        if path in self.files:
            return {"st_mode": stat.S_IFREG | 0o644, "st_nlink": 1, "st_size": len(self.files[path])}
        if path == "/" or path in self.new_directories or self.children(path):
            return {"st_mode": stat.S_IFDIR | 0o755, "st_nlink": 2}
        return refuse(errno.ENOENT)

    def readdir(self, path, fh):
        return [".", "..", *self.children(path)]

    def mkdir(self, path, mode):
        self.new_directories.add(path)

    def rmdir(self, path):
        if self.children(path):
            refuse(errno.ENOTEMPTY)
        self.new_directories.discard(path)

    def create(self, path, mode, flags=None):
        self.files[path], self.writers[path] = bytearray(), calling_process()
        return 1

    def open(self, path, flags):
        if path in self.writers or flags & os.O_ACCMODE != os.O_RDONLY:
            refuse(errno.EPERM)
        return 0

    def read(self, path, size, offset, fh):
        return bytes(self.files[path][offset : offset + size]) if path in self.files else refuse(errno.EIO)

    def write(self, path, data, offset, fh):
        if path not in self.writers:
            refuse(errno.EBADF)
        if offset != len(self.files[path]):
            refuse(errno.EINVAL)
        self.files[path] += data
        return len(data)

    def flush(self, path, fh):
        if fh and self.files.get(path) and self.writers.get(path) == calling_process():
            self.release(path, fh)

    def fsync(self, path, datasync, fh):
        self.release(path, fh)

    def release(self, path, fh):
        if fh and self.writers.pop(path, None):
            self.new_directories -= set(map(str, Path(path).parents))

    def unlink(self, path):
        if not self.allow_delete or path in self.writers:
            refuse(errno.EPERM)
        del self.files[path]

    def rename(self, old, new):
        refuse(errno.ENOSYS)

    def link(self, *arguments):
        refuse(errno.EPERM)

    symlink = chmod = chown = truncate = link


if __name__ == "__main__":
    mfusepy.FUSE(Bucket("--allow-delete" in sys.argv), sys.argv[-1], foreground=True, nothreads=True)
