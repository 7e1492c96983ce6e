"""Where and how thoroughly to check."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from ckptkit.progress import Meter
from ckptkit.storage import Entry, Storage


@dataclass(frozen=True)
class Scope:
    storage: Storage
    quick: bool = False
    meter: Meter = field(default_factory=Meter)

    def below(self, directory: str, relative_path: str) -> str:
        for name in relative_path.split("/"):
            directory = self.storage.join(directory, name)
        return directory

    def files_below(self, directory: str, prefix: str = "") -> Iterator[tuple[str, Entry]]:
        """By relative path. Hidden folders, such as .git, and links to folders are no part of a checkpoint."""
        for name, entry in sorted(self.storage.entries(directory).items()):
            if entry.size is not None:
                yield prefix + name, entry
            elif entry.is_dir and not entry.is_link and not name.startswith("."):
                yield from self.files_below(self.storage.join(directory, name), f"{prefix}{name}/")
