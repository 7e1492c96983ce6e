"""A manager's mirror, on any rank: rank 0 keeps it, and the others help with its uploads."""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from ckptkit import exit_hooks
from ckptkit.catalog import names, places
from ckptkit.catalog.records import Checkpoint
from ckptkit.catalog.writer import RunWriter
from ckptkit.errors import warn
from ckptkit.mirror.keeper import MirrorKeeper
from ckptkit.mirror.team import Team
from ckptkit.progress import Meter
from ckptkit.ranks import Collective, Ranks


class MirrorLink:
    def __init__(self, local: RunWriter, writer: RunWriter, ranks: Ranks) -> None:
        self.run = writer.run
        self.keeper = local.mirror = MirrorKeeper(local, writer)
        self._local, self._ranks, self._pid = local, ranks, os.getpid()
        self._has_team = self._is_open = False
        self.is_settled = True
        """Whether a wait has given the outcome of all that was saved, good or bad."""
        self._helper: threading.Thread | None = None
        self._woken, self._is_closing = threading.Event(), threading.Event()

    def both(self, *, must_answer: bool) -> places.Union:
        """The checkpoints of both places. In an outage it uses the mirror's last listing, unless `must_answer`."""
        try:
            there = self.keeper.look()
        except OSError as error:
            if must_answer:
                error.strerror = error.strerror and f"{error.strerror}. The mirror may hold a newer checkpoint"
                raise
            warn(f"the mirror {self.run.path} cannot be listed, so what it holds may be left out: {error}")
            there = self.keeper.records
        return places.unite(self._local.run.records(), there)

    def before_save(self, call: Collective, *, is_trial: bool) -> None:
        """Get the mirror ready for a save.

        On every rank. Before training a mirror that can't be used raises, and later it only warns.
        """
        if call.is_leader and is_trial and not self._is_open:
            self.keeper.open()
            self._is_open = True
        elif call.is_leader and not (self.keeper.is_listed or self._local.has_saved):
            with suppress(OSError):  # its thread will say so
                self.keeper.look()
        if call.size > 1 and call.on_any_rank(not self._has_team):
            call.gather(None)
            team = Team(
                self._ranks.new_mailbox(),
                call.broadcast(os.urandom(12).hex()),
                call.rank,
                call.size,
                self._ranks.timeout,
            )
            self._has_team, self.keeper.copy_files = True, team.copy
            if not call.is_leader:
                arguments = (self._local.run, self.run, self._woken, self._is_closing)
                self._helper = threading.Thread(
                    target=team.help_out, args=arguments, name="ckptkit-mirror", daemon=True
                )
                self._helper.start()

    def catch_up(self, call: Collective, just_saved: Checkpoint | None = None) -> None:
        """After a save, or a trial of one: start copying what the mirror lacks."""
        self._woken.set()
        self.is_settled = False
        exit_hooks.finish_last(self._finish_at_exit)
        if call.is_leader:
            slot = just_saved and names.parse_slot(self._local.run.storage.split(just_saved.path)[1])
            self.keeper.catch_up(self._local.inventory.records, slot or None)

    def give_warnings(self) -> None:
        while self.keeper.warnings:
            warn(self.keeper.warnings.popleft())

    def wait(self, meter: Meter, *, newest_only: bool = False, is_late: Callable[[], bool] = bool) -> None:
        """Wait until the mirror has all that it should, and raise if it can't get there."""
        if self._pid != os.getpid():
            return
        try:
            self.keeper.wait(meter, newest_only=newest_only, is_late=is_late)
        except BaseException as error:
            self.is_settled = True
            self.keeper.warnings.clear()
            if isinstance(error, OSError) and error.strerror:
                lacking = f"{error.strerror}. The mirror lacks checkpoints that are safe in {self._local.run.path}"
                raise OSError(error.errno, lacking, error.filename or self.run.path) from error
            raise
        self.is_settled = True
        with self._local.lock.turn:
            if self._local.has_saved and not newest_only:
                self._local.prune(Meter())  # those that only waited for the mirror
        self.give_warnings()

    def close(self) -> None:
        if self._pid != os.getpid():
            return
        self._is_closing.set()
        self._woken.set()
        if self._helper is not None:
            self._helper.join()
        self.keeper.close()
        self.is_settled = True
        exit_hooks.forget(self._finish_at_exit)

    def _finish_at_exit(self) -> None:
        try:
            if not self.is_settled:
                self.wait(Meter("Copying to the mirror", None))
        except Exception as error:
            print(f"ckptkit: the copy to the mirror {self.run.path} failed: {error}", file=sys.stderr)
        self.close()
