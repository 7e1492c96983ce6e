"""A manager's saves: in the foreground, in the background, and as a trial before a loop."""

import time
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from ckptkit.engine.collector import collector_paused
from ckptkit.engine.copies import Copies
from ckptkit.engine.holdings import Holdings
from ckptkit.engine.saving import protocol, tool_files
from ckptkit.engine.saving.alone import check_save_without_group
from ckptkit.engine.saving.arguments import as_metrics
from ckptkit.engine.saving.background import Background, make_up_for_failures
from ckptkit.engine.saving.extras import ExtraFiles, WriteExtras, as_info
from ckptkit.engine.saving.frozen import FrozenKeeper
from ckptkit.engine.saving.protocol import Remarks, Save
from ckptkit.engine.saving.room import Forecast, Outlook, warning_about_room
from ckptkit.engine.tensors import host
from ckptkit.engine.tensors.staging import Staging
from ckptkit.engine.workspace import open_workspace
from ckptkit.errors import abbreviate, logger, warn
from ckptkit.ranks import Collective, Ranks
from ckptkit.run.records import Checkpoint
from ckptkit.run.rules import whole_number
from ckptkit.run.writer import RunWriter
from ckptkit.state.capture import capture, check_state
from ckptkit.state.files import savers_in
from ckptkit.storage.progress import Meter, size_text

State = Mapping[str, Any]


class Saver:
    def __init__(
        self,
        writer: RunWriter,
        ranks: Ranks,
        holdings: Holdings,
        progress: bool | None,
        info: State | None,
        extras: WriteExtras | None,
    ) -> None:
        as_info(info)
        if not (extras is None or callable(extras)):
            raise TypeError(f"extras must be a function that takes a folder, not a {type(extras).__name__}")
        self.background = Background()
        self.last_step_begun: int | None = None
        self.copies = Copies(writer, ranks, progress)
        self._writer, self._ranks, self._holdings, self._progress = writer, ranks, holdings, progress
        self._info, self._extras = info, extras
        self._staging = Staging()
        self._frozen = FrozenKeeper(writer)
        self._has_saved = False
        self._warned_of: set[str] = set()

    def save(
        self, step: int, state: State, metrics: State | None, *, weights_only: bool = False, pin: bool = False
    ) -> Checkpoint:
        with self.background.turn():
            started, waited = time.monotonic(), self.background.seconds_waited()
            with collector_paused(), self._ranks.call("save") as call:
                save, remarks = self._begin(call, step, state, metrics, weights_only, pin)
                with call.meter(f"Saving step {save.step}", self._progress) as meter:
                    saved = protocol.write_and_commit(save, self._writer, remarks, meter)
            return self._end(call, saved, started, waited + time.monotonic() - started)

    def save_async(
        self, step: int, state: State, metrics: State | None, *, weights_only: bool = False, pin: bool = False
    ) -> Future[Checkpoint]:
        def finish() -> Checkpoint:
            with call, meter:
                saved = protocol.write_and_commit(save, self._writer, remarks, meter)
            stall = waited + (copied if is_staged else time.monotonic()) - started
            return self._end(call, saved, started, stall)

        def on_advance() -> None:
            self.background.stop_if_aborted()
            call.progress()

        def end_call_unless_begun(*exception: Any) -> None:
            if self.background.flight is earlier:  # or the other ranks would wait for this one
                call.__exit__(*exception)

        with self.background.turn(), ExitStack() as stack:
            call, earlier = self._ranks.call("save"), self.background.flight
            stack.push(end_call_unless_begun)
            started, waited = time.monotonic(), self.background.seconds_waited()
            free_memory = host.free_memory()  # before any rank on this host takes its share
            with collector_paused(), self.copies.paused():
                save, remarks = self._begin(call, step, state, metrics, weights_only, pin)
                is_staged = self._stage(save, free_memory)
                meter = (
                    Meter(on_advance=on_advance)
                    if is_staged
                    else call.meter(f"Saving step {save.step}", self._progress)
                )
                copied = time.monotonic()
            return self.background.start(save.step, self._writer.run.path, finish, here=not is_staged)

    def preflight(self, step: int, state: State, outlook: Outlook) -> Forecast:
        """Check that a loop's saves will work, before it trains."""
        with self.background.turn(), self._ranks.call("steps") as call:
            if call.is_leader:
                as_info(self._info)
                if self._extras is not None:
                    ExtraFiles(self._extras).discard()
            save = self._plan(call, step, state, weights_only=False, is_trial=True)
            protocol.preflight(save, self._writer, Meter(on_advance=call.progress))
        self.copies.after_save(call)
        forecast = Forecast(save, state)
        if call.is_leader:
            size = forecast.size_on_disk() + (tool_files.expected_size(self._writer) if savers_in(state) else 0)
            if warning := warning_about_room(self._writer, size, outlook):
                warn(warning)
        return forecast

    def prepare_buffer(self, forecast: Forecast) -> None:
        """Get the host buffer ready on a thread, so that the first background save stalls no longer than the rest."""
        run = self._writer.run
        if not run.storage.can_write_in_background(run.path):
            return
        self._staging.prepare(forecast.size_to_stage(), forecast.memory_for_this_rank(host.free_memory()))

    def close(self, error: BaseException | None) -> None:
        """Wait for the save in flight and for the copies. `error` is the exception under way, if any."""
        if not self.background.settle():
            return
        with ExitStack() as closing:
            closing.callback(self.background.wait)
            closing.callback(self._staging.release)
            closing.callback(self._writer.lock.close)
            self.copies.close(error)

    def _begin(
        self, call: Collective, step: int, state: State, metrics: State | None, weights_only: bool, pin: bool
    ) -> tuple[Save, Remarks]:
        remarks, save = Remarks(as_metrics(metrics), is_pinned=pin), self._plan(call, step, state, weights_only)
        self.last_step_begun = save.step
        if call.is_leader:
            # Neither may cost a save. Their code is the user's, so it may raise anything.
            try:
                remarks = replace(remarks, info=as_info(self._info))
            except Exception as error:
                warn(f"step {save.step} is saved without its info: {type(error).__name__}: {error}")
            try:
                remarks = replace(remarks, extras=ExtraFiles(self._extras) if self._extras else None)
            except Exception as error:
                warn(f"step {save.step} is saved without its extras: {type(error).__name__}: {error}")
        return save, remarks

    def _plan(self, call: Collective, step: int, state: State, weights_only: bool, *, is_trial: bool = False) -> Save:
        entry = self._holdings.weights_entry
        step = whole_number(step, "step", 0)
        self._writer.lock.check_open()
        if not self._has_saved:
            call.require_same("the mirror", call.gather(self._writer.places.describe_others()))
            call.broadcast(None)
        check_state(state)
        self._holdings.refuse_half_restored(state)
        if (weights_only or any(rule.weights_only for rule in self._writer.home.given or ())) and entry not in state:
            raise ValueError(
                f"a weights-only save or rule needs the entry {entry!r}, and the state has "
                f"{abbreviate([repr(name) for name in state]) or 'none'}: name the right one with weights="
            )
        to_save = {name: value for name, value in state.items() if name == entry or not weights_only}
        check_save_without_group(self._ranks, self._writer.run, step, to_save, is_full=not weights_only)
        self._writer.go_on_from(self._holdings.position_of(state))
        savers = savers_in(to_save)
        own = {name: value for name, value in state.items() if name not in savers}
        captured = capture(own, entry, weights_only=weights_only, alone=call.size == 1)
        captured.tool_entries = list(savers)
        self.copies.before_save(call, is_trial=is_trial)
        save = protocol.plan_save(call, step, captured, self._writer, self._frozen, is_trial=is_trial)
        for message in captured.warnings:
            self._warn_once(message)
        if savers and is_trial:  # a call of the tools would cost a whole save
            workspace = open_workspace(call, self._writer.run, step, list(savers))
            call.agree()
            workspace.remove()
        elif savers:
            save.tools = tool_files.run_tools(call, step, savers, self._writer, entry, is_full=not weights_only)
        return save

    def _stage(self, save: Save, free_memory: int | None) -> bool:
        """Copy the tensors that this rank writes, so that the live state may change. False if it can't."""
        run = self._writer.run
        if not run.storage.can_write_in_background(run.path):
            self._warn_once(
                f"saves to {run.path} run in the foreground, since that mount closes a file when a child process ends. "
                "For rclone, mount with --vfs-cache-mode writes. In steps(), background=False silences this."
            )
            return False
        listed = [save.captured.tensors[name] for name in save.assignment.tensor_names]
        share = free_memory and free_memory // save.assignment.ranks_on_host
        copies = self._staging.copy([each.tensor for each in listed], share)
        for each, copy in zip(listed, copies or (), strict=False):
            each.tensor = copy
        if copies is None:
            self._warn_once("host memory cannot hold a copy of the state, so saves run in the foreground until it can")
        return copies is not None

    def _end(self, call: Collective, saved: protocol.Saved, started: float, stall: float) -> Checkpoint:
        self._has_saved, checkpoint = True, saved.checkpoint
        self._holdings.note_saved()
        if not checkpoint.weights_only:
            make_up_for_failures(self._writer.run.path)
        self.copies.after_save(call)
        if call.is_leader:
            size, seconds = size_text(checkpoint.size), time.monotonic() - started
            step = checkpoint.step
            figures = {"event": "saved", "step": step, "bytes": checkpoint.size, "seconds": seconds, "stall": stall}
            logger.info(
                "saved step %d: %s in %.2f s, with a stall of %.2f s", step, size, seconds, stall, extra=figures
            )
        for message in saved.warnings:
            warn(message)
        return checkpoint

    def _warn_once(self, message: str) -> None:
        if message not in self._warned_of:
            self._warned_of.add(message)
            warn(message)
