"""What a folder should hold, by the other saves of its series, for tools that write no list of their files."""

from collections.abc import Callable
from dataclasses import dataclass

from ckptkit.errors import Problem
from ckptkit.readers.tools.listing import Folder


@dataclass(frozen=True)
class Neighbours:
    """The nearest earlier and later save of the same tool, where there are any."""

    earlier: Folder | None
    later: Folder | None

    @classmethod
    def of(cls, folder: Folder, is_same_tool: Callable[[Folder], bool]) -> "Neighbours":
        earlier, later = (next(filter(is_same_tool, side), None) for side in folder.neighbours)
        return cls(earlier, later)

    @property
    def folders(self) -> list[Folder]:
        return [folder for folder in (self.earlier, self.later) if folder]

    def lacking(self, folder: Folder, is_needed: Callable[[str], object]) -> list[Problem]:
        """A problem for each needed name that the folder lacks, although the saves on both sides of it have it.

        A name that only one of two neighbours has marks a change in the script, and is no fault.
        """
        if not self.folders:
            return []
        nearest, *others = self.folders
        present = {*folder.file_names, *folder.folder_names}
        needed = (name for name in filter(is_needed, nearest.entries) if all(name in each.entries for each in others))
        return [Problem(name, f"it is missing, and {nearest.name} has it") for name in needed if name not in present]
