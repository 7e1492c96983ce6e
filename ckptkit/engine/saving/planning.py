"""The messages that lead from each rank's outline to its assignment: one round, or two if stages have replicas."""

import socket
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from ckptkit.engine.saving import stages
from ckptkit.engine.saving.assignment import Assignment, Outline, interned
from ckptkit.engine.saving.plan import WritePlan, divide
from ckptkit.engine.saving.replicas import checksums_of
from ckptkit.engine.saving.stages import ChecksumsWanted
from ckptkit.ranks import Collective
from ckptkit.state.capture import Captured


def report_of(outline: Outline) -> list[Any]:
    return [socket.gethostname(), outline.pack()]


class Planning:
    """One rank's side. The caller gathers the reports and scatters the replies, so that the round can serve it too."""

    def __init__(self, call: Collective, captured: Captured) -> None:
        self.plan: WritePlan | None = None
        """Only rank 0 gets it."""
        self.checksums: dict[str, str] = {}
        """Those that this rank has taken for the plan."""
        self._call, self._captured = call, captured
        self._hosts: list[str] = []
        self._outlines: list[Outline] = []

    def replies_to(self, reports: Sequence[list[Any]]) -> Sequence[Assignment | ChecksumsWanted]:
        """On rank 0, a reply for each rank. The others have no reports, and give none."""
        self._hosts, self._outlines = [host for host, _ in reports], Outline.unpack(packed for _, packed in reports)
        return (stages.questions(self._outlines) or self._assignments({})) if reports else []

    def assignment_from(self, reply: Assignment | ChecksumsWanted) -> Assignment:
        if isinstance(reply, Assignment):
            return reply
        self.checksums = checksums_of(self._captured, reply.names)
        answers = self._call.gather(self.checksums)
        mine: Assignment = self._call.scatter(answers and self._assignments(stages.alike(self._outlines, answers)))
        return mine

    def _assignments(self, found: Mapping[tuple[int, ...], list[str]]) -> list[Assignment]:
        self.plan, crowding = divide(self._call, self._captured, self._outlines, found), Counter(self._hosts)
        for assignment, host in zip(self.plan.assignments, self._hosts, strict=True):
            assignment.ranks_on_host = crowding[host]
        return interned(self.plan.assignments)
