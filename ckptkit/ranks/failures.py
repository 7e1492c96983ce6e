"""One rank's exception as the same error on every rank."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from ckptkit import errors
from ckptkit.errors import RankError, abbreviate

# Handlers written for one process keep working: the error is a RankError and one of these too.
_KINDS: dict[str, type[Exception]] = {
    kind.__name__: kind
    for kind in (
        errors.CorruptCheckpointError,
        errors.DirectoryInUseError,
        errors.NoCheckpointError,
        errors.StateMismatchError,
        errors.UnsupportedStateError,
        PermissionError,
        FileNotFoundError,
        ConnectionError,
        TimeoutError,
        OSError,
        TypeError,
        ValueError,
    )
}


class Failure(NamedTuple):
    message: str
    kind: str | None = None
    errno: int | None = None


def describe(error: BaseException) -> Failure:
    kind = next((name for name, kind in _KINDS.items() if isinstance(error, kind)), None)
    named = kind or isinstance(error, errors.CheckpointError)
    message = str(error) if named else f"{type(error).__name__}: {error}".removesuffix(": ")
    return Failure(message, kind, error.errno if isinstance(error, OSError) else None)


def name_ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' if len(ranks) > 1 else ''} {abbreviate(sorted(ranks))}"


def combine(by_rank: Mapping[int, Failure]) -> Failure:
    """Ranks that failed alike are named together. The lowest rank's failure gives the kind."""
    alike: dict[str, list[int]] = {}
    for rank in sorted(by_rank):
        alike.setdefault(by_rank[rank].message, []).append(rank)
    lines = [f"{name_ranks(ranks)}: {message}" for message, ranks in alike.items()]
    return by_rank[min(by_rank)]._replace(message=abbreviate(lines, 4, "\n"))


def store_lost(leader: int) -> RankError:
    return RankError(f"rank {leader} or the job's store is gone: the store does not answer")


def as_error(failure: Failure) -> RankError:
    error: Any = _error_class(failure.kind)(failure.message)
    if failure.errno is not None:
        error.errno = failure.errno
    return error  # type: ignore[no-any-return]


@cache
def _error_class(kind: str | None) -> type[RankError]:
    if kind is None:
        return RankError

    def reduce(error: RankError) -> Any:
        return as_error, (Failure(str(error), kind, getattr(error, "errno", None)),)

    return type("RankError", (RankError, _KINDS[kind]), {"__module__": RankError.__module__, "__reduce__": reduce})
