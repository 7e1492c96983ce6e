"""How much more memory this process may use. Linux grants any amount, and then kills who touches it."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# By the controller's name: where it is mounted, its limit, its usage, and the prefix of its statistics.
_CONTROL_GROUPS = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", ""),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def free_memory(root: Path = Path("/")) -> int | None:
    """The free bytes of host memory, within the limits of a container or a Slurm job. None if nobody can tell."""
    try:
        machine = _figures(root / "proc/meminfo")["MemAvailable:"] * 1024
    except (OSError, KeyError, ValueError):
        return None
    return min([machine, *_left_in_control_groups(root)])


def _left_in_control_groups(root: Path) -> Iterator[int]:
    with suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controller, path = line.split(":", 2)
            if controller not in _CONTROL_GROUPS:
                continue
            mount, limit, usage, prefix = _CONTROL_GROUPS[controller]
            for group in (Path(path), *Path(path).parents):
                directory = root / mount / group.relative_to("/")
                with suppress(OSError, KeyError, ValueError):  # not visible from here, or "max"
                    left = int((directory / limit).read_text()) - int((directory / usage).read_text())
                    cached = _figures(directory / "memory.stat")
                    yield left + cached[f"{prefix}inactive_file"] + cached[f"{prefix}active_file"]


def _figures(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}
