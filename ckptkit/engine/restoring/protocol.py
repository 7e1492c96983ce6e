"""One restore on one rank, from top to bottom.

For each candidate the ranks read its index, match it to the state, and read and check its blocks. They agree after
each stage, and nothing live has changed by the last. Only then does `Prepared.apply` fill the live tensors, in a
second pass through the same open files, and load the objects.
"""

from collections.abc import Collection, MutableMapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import increment_version

from ckptkit.engine.restoring import generators, tool_files
from ckptkit.engine.restoring.frozen import FrozenSource, open_source
from ckptkit.engine.restoring.source import Source
from ckptkit.engine.restoring.together import Attempt
from ckptkit.engine.tensors import host
from ckptkit.errors import CheckpointError, DamageError, FormatError, abbreviate
from ckptkit.ranks import Collective
from ckptkit.run.contents import Contents
from ckptkit.run.directory import Run
from ckptkit.run.verification import problems_in
from ckptkit.state import buckets, flags, gradients
from ckptkit.state.capture import RNG_PATH
from ckptkit.state.decode import Decoder
from ckptkit.state.files import Files, SavedFiles
from ckptkit.state.identity import weights_names
from ckptkit.state.live_classes import classes_in
from ckptkit.state.match import match
from ckptkit.state.plan import Plan, Stage
from ckptkit.state.walk import is_stateful, leaves, show
from ckptkit.storage.progress import Meter

State = MutableMapping[str, Any]

_SHARE_OF_FREE_MEMORY = 0.5


@dataclass(frozen=True)
class Options:
    strict: bool = True
    rng: bool = True
    is_beside_others: bool = False
    """Whether the global generators go with other weights, so that only a restore of every entry may set them."""
    advice: str = "Pass strict=False to restore the parts that match."
    """What the caller can do if the keys differ."""


@dataclass
class Prepared:
    """A checkpoint that fits the state, and whose every needed block has been checked."""

    source: Source
    frozen: FrozenSource
    plan: Plan
    title: str
    open_files: ExitStack

    def apply(self) -> None:
        try:
            self.source.read_into(self.plan.in_place)
        except DamageError as damage:
            raise CheckpointError(
                f"{self.title} changed while it was being restored ({damage}), so the objects are only partly "
                "restored: restore again"
            ) from None
        for request in self.plan.in_place:
            if not request.target.is_inference():
                increment_version(request.target)
        self.open_files.close()  # a loader may start workers now, which would keep these files on the disk
        self.plan.apply()


def prepare(attempt: Attempt, state: State, options: Options, meter: Meter, opened: ExitStack, home: Run) -> Prepared:
    """Index, match and check one candidate. Its files stay open in `opened`. `home` is the manager's own run."""
    call, record, manifest = attempt.call, attempt.record, attempt.record.manifest
    title = record.path + (" (a weights-only checkpoint)" if record.checkpoint.weights_only else "")

    open_files = opened.enter_context(ExitStack())
    contents = attempt.on_every_rank(lambda: open_files.enter_context(Contents(record, call.rank, call.size)))
    source, frozen = open_source(contents, meter, open_files)
    if contents.left_out:
        frozen.compare(state, call)

    def match_here() -> Plan:
        plan = _match(source, state, options, call)
        if plan.lacks_anything and manifest.per_rank and call.size == manifest.world_size:
            contents.merge_ranks()  # the model may have been split in another way
            plan = _match(source, state, options, call) if contents.merged else plan
        if plan.needing_values:
            plan = _match(source, state, options, call, plan.needing_values)
        if not options.strict and plan.lacks_anything:
            _require_some_weights(plan, state, manifest.weights_entry)
        return plan

    plan = attempt.on_every_rank(match_here)
    _excuse_what_other_ranks_take(call, plan)
    plan.check(title, options.advice)

    is_resume = generators.takes_weights(state, contents.entries, manifest)
    is_resume &= not options.is_beside_others or state.keys() >= {*contents.entries, *record.tool_entries}
    has_rng = options.rng and contents.rng is not None and is_resume
    generator_states = source.allocate(contents.rng if has_rng else None)
    room = _room_for_blocks(plan, attempt.ranks_on_host) if record.storage.has_costly_reads else 0
    attempt.on_every_rank(
        lambda: source.read_into(
            plan.fresh + generator_states, later=plan.in_place, every_block=call.size == 1, room=room
        )
    )
    plan.compare_values()
    plan.check(title, options.advice)

    tool_files.plan_loads(plan, attempt, contents, state, home, meter, opened)
    if attempt.is_before_nan:
        plan.add(Stage.OTHERS, (), partial(gradients.drop_if_not_finite, plan.given_gradients))
    if has_rng:
        states = Decoder({each.name: each.target for each in generator_states}).decode(contents.rng, RNG_PATH)
        generators.plan_globals(plan, states, state, manifest, call)
    unmerged = [name for name in contents.entries if name in state and name not in contents.merged]
    plan.notes += generators.resizing_notes(manifest, call.size, unmerged, rng=has_rng)
    if call.is_leader and (problems := problems_in(record, manifest.extras, Meter(on_advance=call.progress))):
        plan.notes.append(f"the extras of {record.path} are damaged ({DamageError(*problems)}). The restore needs none")
    return Prepared(source, frozen, plan, title, open_files)


def _match(source: Source, state: State, options: Options, call: Collective, with_values: Collection[str] = ()) -> Plan:
    """Plan the restore. The tensors of the entries `with_values` are read first."""
    contents = source.contents
    nodes = {name: node for name, node in contents.entries.items() if name in state}
    tensors = source.stand_ins(list(nodes.values()), [nodes[name] for name in with_values])
    decoder = Decoder(tensors, keep_objects=True, live_classes=lambda: classes_in(state))
    saved = decoder.decode_entries(nodes)
    generators.branch_copied_generators(saved, contents.manifest, call)
    saved |= {name: SavedFiles() for name in contents.record.tool_entries if name in state}
    plan = Plan(options.strict)
    _plan_autograd(plan, {name: state[name] for name in nodes}, contents.autograd, call)
    match(plan, state, saved, decoder, contents.manifest.weights_entry)
    for name in (*contents.entries, *contents.record.tool_entries):
        if name not in state:
            plan.unclaimed(show((name,)))
    return plan


def _plan_autograd(plan: Plan, state: State, recorded: Any, call: Collective) -> None:
    """Plan what steers a backward pass and is in no `state_dict()`. Earlier releases recorded none of it."""
    for path, leaf in leaves(state):
        if isinstance(leaf, nn.Module):
            plan.add(Stage.MODULES, path, partial(gradients.drop_out_of_reach, leaf))
    try:
        if recorded:
            flags.plan_restore(plan, state, recorded["requires_grad"])
            buckets.plan_restore(plan, state, recorded["buckets"], call.members)
    except (LookupError, TypeError, ValueError) as error:
        raise FormatError(f"the checkpoint's record of flags and buckets is not well-formed: {error!r}") from error


def _require_some_weights(plan: Plan, state: State, weights_entry: str | None) -> None:
    """Refuse a lenient restore that would leave all the weights as they are, and go on from the saved step."""

    def has_weights(value: Any) -> bool:
        if isinstance(value, nn.Module):
            return any(True for _ in value.parameters())
        return isinstance(value, Tensor | Files) or is_stateful(value)

    names = weights_names(state, weights_entry)
    if plan.loaded_entries.isdisjoint(names) and any(
        has_weights(leaf) for name in names for _, leaf in leaves(state[name])
    ):
        plan.conflict(
            f"no key of {abbreviate([show((name,)) for name in names])} is in the checkpoint, so no weight would be "
            f"restored. It has {abbreviate(plan.left_over, 3) or 'no others'}. For keys that have moved, use "
            "load_weights with rename="
        )


def _excuse_what_other_ranks_take(call: Collective, plan: Plan) -> None:
    """Forget the left-over keys that another rank takes.

    In a pipeline, each rank has only some of the saved keys. A key is left over only if no rank has it.
    """
    left_over = call.broadcast(sorted(set().union(*call.gather(plan.left_over))))
    if left_over and call.size > 1:
        taken = call.gather([label for label in left_over if label in plan.claimed])
        plan.excuse(set(call.broadcast(sorted(set().union(*taken)))))


def _room_for_blocks(plan: Plan, ranks_on_host: int) -> int:
    """The host memory that may hold a store's blocks between the two passes."""
    free = (host.free_memory() or 0) // ranks_on_host - sum(
        each.target.nbytes for each in plan.fresh if each.target.is_cpu
    )
    return max(0, int(free * _SHARE_OF_FREE_MEMORY))
