"""The settings of a check of checkpoints."""

from dataclasses import dataclass, field

from ckptkit.readers.tools import known_formats
from ckptkit.readers.tools.listing import Session
from ckptkit.storage import Storage
from ckptkit.storage.progress import Meter


@dataclass(frozen=True)
class Scope:
    """The storage to check, whether sizes are enough (`quick`), and where progress goes."""

    storage: Storage
    quick: bool = False
    meter: Meter = field(default_factory=Meter)

    def session(self, *, loading: bool = False) -> Session:
        """A context for looking at other tools' files with these settings."""
        return known_formats.session(self.storage, quick=self.quick, meter=self.meter, loading=loading)

    def below(self, directory: str, relative_path: str) -> str:
        """The path that a relative path with "/" names below a directory."""
        for name in relative_path.split("/"):
            directory = self.storage.join(directory, name)
        return directory
