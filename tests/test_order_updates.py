"""An order that was updated after a save or a deletion is the one that a fresh look gives."""

import random

import pytest

from ckptkit import Best, CheckpointManager, Last
from ckptkit.run.order import Order
from tests.support import marked


def described(order):
    fields = {name: value for name, value in vars(order).items() if name != "_is_one_line"}
    return fields, order._is_one_line, order.repeats_a_step()


@pytest.mark.parametrize("keep", [None, Last(3), [Last(2), Best("loss", "min", 2, weights_only=True)]])
def test_through_saves_repeated_steps_roll_backs_and_new_writers(run, monkeypatch, keep):
    updated, were_short, chance = Order.updated, [], random.Random(0)

    def compared(earlier, listings):
        later = updated(earlier, listings)
        were_short.append(later.history is earlier.history)
        assert described(later) == described(Order(listings))
        return later

    monkeypatch.setattr(Order, "updated", compared)
    state, step = marked(0), 0
    for _ in range(3):
        with CheckpointManager(run, keep=keep) as manager:
            manager.restore(state)
            for number in range(8):
                if number == 3 and chance.random() < 0.6:
                    step = manager.restore(
                        state, [each for each in manager.checkpoints() if not each.weights_only][-2]
                    ).step
                step += number != 6
                manager.save(step, state, metrics={"loss": chance.random()})
    assert True in were_short and False in were_short
