"""A manager's saves: in the foreground, in the background, and as a trial before a loop."""

import time
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any

from ckptkit.access import RunAccess
from ckptkit.catalog.records import Checkpoint
from ckptkit.catalog.rules import whole_number
from ckptkit.errors import CheckpointError, abbreviate, logger, warn
from ckptkit.progress import Meter, size_text
from ckptkit.ranks import Collective
from ckptkit.saving import protocol
from ckptkit.saving.alone import check_save_without_group
from ckptkit.saving.arguments import as_metrics
from ckptkit.saving.background import Background
from ckptkit.saving.protocol import Save
from ckptkit.saving.room import Forecast, Outlook, warning_about_room
from ckptkit.state.capture import capture, check_state
from ckptkit.tensors import host
from ckptkit.tensors.staging import Staging

State = Mapping[str, Any]


class Saver:
    def __init__(self, access: RunAccess) -> None:
        self.background = Background()
        self.last_step_begun: int | None = None
        self._access = access
        self._staging = Staging()
        self._has_saved = False
        self._warned_of: set[str] = set()

    def save(self, step: int, state: State, metrics: State | None, *, weights_only: bool = False) -> Checkpoint:
        with self.background.turn():
            started, waited = time.monotonic(), self.background.seconds_waited()
            with self._access.ranks.call("save") as call:
                numbers, save = as_metrics(metrics), self._plan(call, step, state, weights_only)
                weights, self.last_step_begun = self._access.holdings.weights_of(state), save.step
                with self._access.meter(call, f"Saving step {save.step}") as meter:
                    saved = protocol.write_and_commit(save, self._access.writer, numbers, meter)
            self._access.holdings.note_saved(weights)
            return self._report(call, saved, started, waited + time.monotonic() - started)

    def save_async(
        self, step: int, state: State, metrics: State | None, *, weights_only: bool = False
    ) -> Future[Checkpoint]:
        def finish() -> Checkpoint:
            with open_call, meter:
                saved = protocol.write_and_commit(save, self._access.writer, numbers, meter)
            self._access.holdings.note_saved(weights)
            return self._report(call, saved, started, waited + (copied if is_staged else time.monotonic()) - started)

        def on_advance() -> None:
            self.background.stop_if_aborted()
            call.progress()

        with self.background.turn():
            started, waited = time.monotonic(), self.background.seconds_waited()
            free_memory = host.free_memory()  # before any rank on this host takes its share
            with ExitStack() as stack:
                call = stack.enter_context(self._access.ranks.call("save"))
                numbers, save = as_metrics(metrics), self._plan(call, step, state, weights_only)
                weights, self.last_step_begun = self._access.holdings.weights_of(state), save.step
                if is_staged := self._stage(save, free_memory):
                    meter = Meter(on_advance=on_advance)
                else:
                    self._warn_once(
                        "host memory cannot hold a copy of the state, so saves run in the foreground until it can"
                    )
                    meter = self._access.meter(call, f"Saving step {save.step}")
                open_call, copied = stack.pop_all(), time.monotonic()
            title = f"the background save of step {save.step} to {self._access.writer.run.path}"
            return self.background.start(title, finish, here=not is_staged)

    def preflight(self, step: int, state: State, outlook: Outlook) -> Forecast:
        """Check that a loop's saves will work, before it trains."""
        with self.background.turn(), self._access.ranks.call("steps") as call:
            save = self._plan(call, step, state, weights_only=False, is_trial=True)
            protocol.preflight(save, self._access.writer, Meter(on_advance=call.progress))
        forecast = Forecast(save, state)
        if call.is_leader and (warning := warning_about_room(self._access.writer, forecast.size_on_disk(), outlook)):
            warn(warning)
        return forecast

    def prepare_buffer(self, forecast: Forecast) -> None:
        """Get the host buffer ready on a thread, so that the first background save stalls no longer than the rest."""
        self._staging.prepare(
            forecast.size_to_stage(), forecast.memory_for_this_rank(host.free_memory()), forecast.device
        )

    def close(self) -> None:
        if self.background.settle():
            self._access.writer.lock.close()
            self._staging.release()
            self.background.wait()

    def _plan(self, call: Collective, step: int, state: State, weights_only: bool, *, is_trial: bool = False) -> Save:
        access, entry = self._access, self._access.weights_entry
        step = whole_number(step, "step", 0)
        access.writer.lock.check_open()
        check_state(state)
        if access.holdings.is_mixed:
            raise CheckpointError("the last restore failed part-way and left a mixed state: restore again, then save")
        if (weights_only or any(rule.weights_only for rule in access.writer.pruner.given or ())) and entry not in state:
            raise ValueError(
                f"a weights-only save or rule needs the entry {entry!r}, and the state has "
                f"{abbreviate([repr(name) for name in state]) or 'none'}: name the right one with weights="
            )
        to_save = {name: value for name, value in state.items() if name == entry or not weights_only}
        check_save_without_group(access.ranks, access.writer.run, to_save, is_full=not weights_only)
        position, warning = access.holdings.before_save(state)
        if position is not None:
            access.writer.move_to(position)
        captured = capture(state, entry, weights_only=weights_only, alone=call.size == 1)
        for message in filter(None, [warning]):
            self._warn_once(message)
        return protocol.plan_save(call, step, captured, compare_in_full=not (self._has_saved or is_trial))

    def _stage(self, save: Save, free_memory: int | None) -> bool:
        """Copy the tensors that this rank writes, so that the live state may change. False if they don't fit."""
        listed = [save.captured.tensors[name] for name in save.assignment.tensor_names]
        share = free_memory and free_memory // save.assignment.ranks_on_host
        copies = self._staging.copy([each.tensor for each in listed], share)
        for each, copy in zip(listed, copies or (), strict=False):
            each.tensor = copy
        return copies is not None

    def _report(self, call: Collective, saved: protocol.Saved, started: float, stall: float) -> Checkpoint:
        self._has_saved, checkpoint = True, saved.checkpoint
        if call.is_leader:
            size, seconds = size_text(checkpoint.size), time.monotonic() - started
            logger.info("saved step %d: %s in %.2f s, with a stall of %.2f s", checkpoint.step, size, seconds, stall)
        for message in saved.warnings:
            warn(message)
        return checkpoint

    def _warn_once(self, message: str) -> None:
        if message not in self._warned_of:
            self._warned_of.add(message)
            warn(message)
