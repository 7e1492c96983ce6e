"""All that the rest of ckptkit knows of the drill: the surroundings in which this process finds and writes its runs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from ckptkit.drill import sandbox
from ckptkit.drill.places import DrillPlaces
from ckptkit.drill.sandbox import Report, Sandbox
from ckptkit.run.place import Place
from ckptkit.run.places import Places
from ckptkit.storage import PathLike, Storage, locate

if TYPE_CHECKING:
    from ckptkit.job.job import Job


class Surroundings:
    """Those of a real job."""

    is_real = True
    """Whether saves land in the run's directory, so that others may be told of them."""

    def locate(self, path: PathLike, **options: Any) -> tuple[Storage, str]:
        """Where a manager finds a run or a checkpoint."""
        return locate(path, **options)

    def file(self, storage: Storage, path: str, *, is_saving: bool) -> tuple[Storage, str]:
        """Where `ckptkit.save` and `ckptkit.load` find a file."""
        return storage, path

    def places(self, home: Place, mirrors: Sequence[Place]) -> Places:
        return Places(home, mirrors)

    def job(self, real: "type[Job]", seconds_to_restore: Callable[[], float]) -> Callable[..., "Job"]:
        """What makes the job of a loop."""
        return real

    def admit_framework(self, name: str) -> None:
        """Before a framework trains with its own saves and its own rotation."""


class _Drilled(Surroundings):
    """Those of a script under `ckptkit drill`: it reads the real places, and writes to the scratch directory."""

    is_real = False

    def __init__(self, drill: Sandbox) -> None:
        self._drill = drill

    def locate(self, path: PathLike, **options: Any) -> tuple[Storage, str]:
        storage, location = locate(path, **options)
        return sandbox.read_only(storage), location

    def file(self, storage: Storage, path: str, *, is_saving: bool) -> tuple[Storage, str]:
        if storage.has_local_paths:  # the redirection of the script's own calls covers it
            return storage, path
        return self._drill.place_of_url(storage, path, is_saving=is_saving)

    def places(self, home: Place, mirrors: Sequence[Place]) -> Places:
        return DrillPlaces(Place(self._drill.stand_in(home.run), home.given), sources=[home, *mirrors])

    def job(self, real: "type[Job]", seconds_to_restore: Callable[[], float]) -> Callable[..., "Job"]:
        from ckptkit.drill.job import DrilledJob  # here, since `ckptkit.save` needs none of the engine

        return partial(DrilledJob, self._drill, seconds_to_restore)

    def admit_framework(self, name: str) -> None:
        self._drill.finish(Report(f"it trains with {name}, and a drill needs ckptkit.attach or a loop over steps()"))


def surroundings() -> Surroundings:
    return Surroundings() if (drill := sandbox.current()) is None else _Drilled(drill)
