"""The settings of a check of checkpoints."""

from dataclasses import dataclass, field

from ckptkit import foreign
from ckptkit.foreign.places import Session
from ckptkit.progress import Meter
from ckptkit.storage import Storage


@dataclass(frozen=True)
class Scope:
    """The storage to check, whether sizes are enough (`quick`), and where progress goes."""

    storage: Storage
    quick: bool = False
    meter: Meter = field(default_factory=Meter)

    def session(self, *, loading: bool = False) -> Session:
        """A context for looking at other tools' files with these settings."""
        return foreign.session(self.storage, quick=self.quick, meter=self.meter, loading=loading)

    def below(self, directory: str, relative_path: str) -> str:
        """The path that a relative path with "/" names below a directory."""
        for name in relative_path.split("/"):
            directory = self.storage.join(directory, name)
        return directory
