"""Python's own calls as they were before the redirection, for the code that carries it out."""

from io import open as open_file
from os import (
    access,
    chdir,
    chmod,
    getcwd,
    link,
    listdir,
    lstat,
    mkdir,
    open,
    readlink,
    replace,
    rmdir,
    scandir,
    stat,
    unlink,
    utime,
)

__all__ = [
    "access",
    "chdir",
    "chmod",
    "getcwd",
    "link",
    "listdir",
    "lstat",
    "mkdir",
    "open",
    "open_file",
    "readlink",
    "replace",
    "rmdir",
    "scandir",
    "stat",
    "unlink",
    "utime",
]
