"""The arguments that a resume does not take from the script, or that change what Trainer's count of steps means."""

from collections.abc import Mapping
from typing import Any

from ckptkit.errors import StateMismatchError, warn

_OF_THE_OPTIMIZER = ("learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon")


def to_record(args: Any, state: Any, earlier: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of a save. The optimizer's stay those of the `earlier` record that it was restored with."""
    examples = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
    of_optimizer = {name: earlier.get(name, vars(args)[name]) for name in _OF_THE_OPTIMIZER}
    return {"examples": examples, "max_steps": state.max_steps, **of_optimizer}


def compare(saved: Mapping[str, Any], args: Any, state: Any) -> None:
    """Warn of each change since the checkpoint, and raise if one would pass off a half-trained run as finished."""
    now = to_record(args, state, {})
    if undone := [
        f"{name} is {saved[name]} and not {now[name]}" for name in _OF_THE_OPTIMIZER if saved[name] != now[name]
    ]:
        warn(
            f"the optimizer goes on with the checkpoint's settings, so {', '.join(undone)}. To change one, set it in "
            "the optimizer's groups in a callback's on_train_begin, and a rate in the scheduler's base_lrs too"
        )
    if saved["examples"] == now["examples"]:
        return
    change = f"a step had {saved['examples']} examples up to step {state.global_step}, and has {now['examples']}"
    if args.max_steps <= 0 and now["max_steps"] <= state.global_step < saved["max_steps"]:
        raise StateMismatchError(
            f"{change}, so Trainer would take the run for finished. Keep the product of the batch size, "
            "gradient_accumulation_steps and the number of ranks as it was, or set max_steps"
        )
    warn(f"{change}. Trainer counts steps, so it goes on from another place in the data")
