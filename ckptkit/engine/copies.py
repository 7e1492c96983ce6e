"""A manager's copies to its mirrors, as every rank sees them: rank 0 makes them, and the others help to upload."""

import math
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime, timezone

from ckptkit.engine.nodes import Nodes
from ckptkit.errors import DirectoryInUseError, RankError, abbreviate, tell, warn
from ckptkit.ranks import Collective, Ranks, exit_hooks
from ckptkit.ranks.copy_team import Team
from ckptkit.ranks.node_team import NodeTeam
from ckptkit.run import elsewhere
from ckptkit.run.copier import Copier
from ckptkit.run.notes import Elsewhere, JobRecord, JobState, error_text
from ckptkit.run.part_writer import Kept, PartWriter
from ckptkit.run.place import Place, warning_on_failure
from ckptkit.run.writer import RunWriter
from ckptkit.storage.progress import Meter

_LABEL = "Copying to the mirror"
_SECONDS_TO_RECORD = 5.0
_OUTAGE_AT_A_NOTICE = 15.0
"""A preempted job has about half a minute, and should end by itself."""
_BACKLOG_AT_A_NOTICE = 10.0
"""The seconds for older checkpoints, such as the best, once the mirror has the newest."""


class _Link:
    """One rank's part in keeping one mirror. It does not keep its manager alive, so a dropped one frees its lock."""

    def __init__(self, writer: RunWriter, mirror: Place) -> None:
        self.copier, self.mirror = Copier(writer.places, mirror), mirror
        self.team: Team | NodeTeam | None = None
        self.is_owed = False
        """Whether this rank answers for the mirror's having the newest checkpoint."""
        self.is_reported = True
        """Whether a wait has given the outcome of all that was saved, good or bad."""
        self.pid = os.getpid()
        self.copier.keep_alive = self
        self._home, self._writer = writer.run, weakref.ref(writer)

    def share_with(self, team: Team | NodeTeam) -> None:
        self.team = team
        self.copier.share_with(team)

    def enlist(self, team: NodeTeam) -> None:
        """On every rank: answer rank 0's requests for this node's files, until the manager or the process ends."""
        self.share_with(team)
        self._finish_at_exit()
        team.listen(keep_alive=self)

    def begin(self, *, is_leader: bool, is_writer: bool) -> None:
        """On every rank: start copying what the mirror lacks."""
        self._finish_at_exit()
        self.is_reported, self.copier.work.is_writer = False, is_writer
        if self.team is not None:
            self.team.wake(keep_alive=self)
        if is_leader:
            self.is_owed = True
            self.copier.catch_up()

    def wait(self, meter: Meter, *, newest_only: bool = False, is_late: Callable[[], bool] = bool) -> None:
        """Wait until the mirror has all that it should, and raise if it can't get there."""
        patience = _OUTAGE_AT_A_NOTICE if newest_only else math.inf
        try:
            self.copier.wait(meter, newest_only=newest_only, is_late=is_late, longest_outage=patience)
        except BaseException as error:
            self.copier.warnings.clear()
            if isinstance(error, OSError) and error.strerror:
                others = " and on the other nodes. Start the job there again" * isinstance(self.team, NodeTeam)
                lacking = f"{error.strerror}. The mirror lacks checkpoints that are safe in {self._home.path}{others}"
                raise OSError(error.errno, lacking, error.filename or self.mirror.run.path) from error
            raise
        finally:
            self.is_reported = True
        if (writer := self._writer()) is not None and writer.places.has_saved and not newest_only:
            with writer.lock.turn:
                writer.prune(Meter())  # those that only waited for the mirror
        self.give_warnings()

    def await_rank_0(self, meter: Meter, *, until_closed: bool = False) -> None:
        """On another node: stay for as long as rank 0 may need this disk, and raise if the mirror stays behind."""
        try:
            if isinstance(self.team, NodeTeam) and self.team.rank:
                self.team.await_mirror(meter, until_closed=until_closed)
        except RankError:
            if self.copier.work.is_writer:  # a manager that has only restored has nothing to answer for
                raise
        finally:
            self.is_reported = True

    def give_warnings(self) -> None:
        while self.copier.warnings:
            warn(self.copier.warnings.popleft())

    def close(self) -> None:
        self.copier.stop()
        self.is_reported = True
        if self.team is not None:
            self.team.close()

    def _finish_at_exit(self) -> None:
        _links.add(self)
        exit_hooks.finish_last(_finish_at_exit)


_links: "weakref.WeakSet[_Link]" = weakref.WeakSet()
"""For the exit. A link's threads keep it alive for as long as they have work."""


class Copies:
    """What a manager's saves and jobs do about the run's places, beyond committing in its directory."""

    def __init__(self, writer: RunWriter, ranks: Ranks, progress: bool | None) -> None:
        self._places, self._ranks, self._progress = writer.places, ranks, progress
        # A loop that was left records its ending at the exit, and must not keep a dropped manager's lock until then.
        self._writer: RunWriter = weakref.proxy(writer)
        self._links = [_Link(writer, mirror) for mirror in self._places.mirrors]
        self._is_leader = self._owns_disk = self._has_tried = self._is_held_back = False
        self.nodes = (
            Nodes(writer, ranks, self._links[0].mirror, self._links[0].enlist)
            if self._links and not self._places.is_shared
            else None
        )

    def before_save(self, call: Collective, *, is_trial: bool) -> None:
        """On every rank. Before training a mirror that can't be used raises, and later it only warns."""
        if self.nodes is not None:
            self.nodes.before_save(call)
        self._is_leader, self._owns_disk = call.is_leader, call.owns_disk
        for link in self._links:
            if call.is_leader and is_trial and not self._has_tried:
                link.copier.work.try_writing()
            self._form_team(call, link)
            link.give_warnings()
        self._has_tried |= is_trial

    def after_save(self, call: Collective) -> None:
        """On every rank, also after a trial of a save: start copying what the mirrors lack."""
        for link in () if self._is_held_back else self._links:
            link.begin(is_leader=call.is_leader, is_writer=True)

    @contextmanager
    def held_back(self) -> Iterator[None]:
        """On every rank: a save inside this `with` may yet be replaced, so its copy begins only afterwards."""
        self._is_held_back = True
        try:
            yield
        finally:
            self._is_held_back = False
            for link in self._links:
                link.begin(is_leader=self._is_leader, is_writer=True)

    def after_restore(self) -> None:
        """A job that finds nothing left to train may have been killed before its last copy, so `close` looks."""
        for link in self._links:
            if self.nodes is not None and (team := self.nodes.team) is not None:
                if not team.wakes:  # at the exit, rank 0 would look too late for the other nodes
                    link.begin(is_leader=team.rank == 0, is_writer=False)
            elif self._places.has_looked and not link.is_owed:  # only rank 0 looks
                link.is_owed, link.copier.work.is_writer = True, False

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Pause the copies inside this `with`, to leave the processors to a save."""
        with ExitStack() as pauses:
            for link in self._links:
                pauses.enter_context(link.copier.paused())
            yield

    def catch_up(self) -> None:
        """On every rank, for a job with no step left: give each place what it lacks."""
        with self._ranks.call("steps") as call, self._writer.lock.turn:
            self.before_save(call, is_trial=False)
            if call.owns_disk and self._writer.run.slots():
                with suppress(OSError, DirectoryInUseError):  # it is only needed to record the ending
                    (self._writer if call.is_leader else PartWriter(self._writer)).open()
            self.after_save(call)
            call.agree()
        self.await_copies()

    def await_copies(self, *, newest_only: bool = False, is_late: Callable[[], bool] = bool) -> None:
        """On every rank: wait until each mirror has the newest checkpoint, and raise if one can't get it."""
        for link in self._links:
            if newest_only and link.is_owed and link.copier.lacks_newest and (last := self._places.last_save):
                tell(
                    f"step {last.manifest.step} is saved, but not in the mirror yet. Waiting for {link.mirror.run.path}"
                )
            with self._ranks.call("steps") as call:
                link.is_reported |= not call.is_leader  # by this call, whichever way it ends
                call.agree()  # first, so that the other ranks see rank 0's progress
                if call.is_leader:
                    with call.meter(_LABEL, self._progress) as meter:
                        link.wait(meter, newest_only=newest_only, is_late=is_late)
                    if newest_only:
                        self._await_backlog(link, is_late)
                call.gather(None)
                kept, leading = call.broadcast(self._for_other_disks() if call.is_leader else None)
            if kept is not None and self._owns_disk and not call.is_leader:
                with self._writer.lock.turn:
                    if not newest_only:
                        PartWriter(self._writer).follow(Kept(*kept), Meter())  # those that only waited for the mirror
                    with warning_on_failure(f"update the notes of {self._places.home.run.path}"):
                        self._places.home.update_notes(elsewhere=tuple(Elsewhere(*each) for each in leading))

    def _for_other_disks(self) -> tuple[Kept | None, Sequence[Elsewhere]]:
        """What rank 0 keeps, and the mirror's newest and best checkpoints, which a late node may lack."""
        if self.nodes is None:
            return None, ()
        home, order = self._places.home, self._places.order()
        return Kept.at(home), elsewhere.summarize(order, home.run, order.copies, is_home=True)

    def seconds_per_copy(self) -> float:
        return max((link.copier.work.seconds_per_copy() for link in self._links), default=0.0)

    def record_ending(self, state: JobState, error: BaseException | None = None) -> None:
        """Record in each place where the job stands. It waits for no other rank."""
        if not (self._owns_disk and self._is_the_runs_job()):
            return
        job = JobRecord(state, datetime.now(timezone.utc).isoformat(), error_text(error))
        for link in self._links if self._is_leader else ():
            link.copier.record(job, 0 if state == "running" else _SECONDS_TO_RECORD)
        home = self._places.home
        home.job = job
        no_mirror = {} if self._links and self._is_leader else {"mirror": None}  # or an earlier job's would stay
        home.update_notes(**self._places.summary(home, self._places.order()), **no_mirror)

    def close(self, error: BaseException | None) -> None:
        """Wait for the mirrors. Under an exception it only waits for a copy whose outcome nobody has heard."""
        with ExitStack() as closing:
            links = [link for link in self._links if link.pid == os.getpid()]
            for link in links:
                closing.callback(link.close)
            for link in links:
                is_wanted = error is None or not (link.is_reported or isinstance(error, KeyboardInterrupt))
                if link.is_owed and is_wanted and (link.copier.work.is_writer or self._stands_in_for_writer(link)):
                    of_a_reader = [] if link.copier.work.is_writer else [PermissionError]
                    with Meter(_LABEL, self._progress) as meter, suppress(*of_a_reader):
                        link.wait(meter)
                    link.is_owed = False
                elif is_wanted:
                    link.await_rank_0(Meter(), until_closed=error is None)

    def _await_backlog(self, link: _Link, is_late: Callable[[], bool]) -> None:
        link.copier.await_rest(_BACKLOG_AT_A_NOTICE, is_late)
        if not link.copier.is_at_rest and (left := self._places.wanted(link.mirror, self._places.order())):
            steps = abbreviate([str(each.source.manifest.step) for each in left])
            tell(f"the mirror has the newest step, and still lacks these from {self._writer.run.path}: {steps}")

    def _is_the_runs_job(self) -> bool:
        try:
            return self._writer.lock.is_held()
        except ReferenceError:  # the manager was dropped, and another job may have come since
            home = self._places.home
            home.refresh()
            return home.job is not None and home.notes.job == home.job

    def _stands_in_for_writer(self, link: _Link) -> bool:
        """Whether a manager that has only restored has to make the copy that the run's writer did not."""
        places = self._places
        if not any(each.is_urgent for each in places.wanted(link.mirror, places.order())):
            return False
        with suppress(OSError):  # a directory that is read-only
            return not self._writer.lock.is_held_by_another()
        return False

    def _form_team(self, call: Collective, link: _Link) -> None:
        if call.size > 1 and call.on_any_rank(link.team is None):
            call.gather(None)
            nonce, runs = call.broadcast(os.urandom(12).hex()), (self._writer.run, link.mirror.run)
            link.share_with(Team(self._ranks.new_mailbox(), nonce, call.rank, call.size, self._ranks.timeout, *runs))


def _finish_at_exit() -> None:
    with ExitStack() as finishing:
        for link in [link for link in _links if link.pid == os.getpid()]:
            finishing.callback(link.close)
            if not link.is_reported:
                finishing.callback(_wait_at_exit, link)


def _wait_at_exit(link: _Link) -> None:
    try:
        with Meter(_LABEL, None) as meter:
            link.await_rank_0(meter) if link.copier.is_at_rest else link.wait(meter)
    except Exception:
        tell(f"the copy to the mirror {link.mirror.run.path} failed")
        raise
