"""Python's garbage collector is as it was, wherever Ctrl-C strikes."""

import gc
import itertools
import os
import sys

import pytest

from ckptkit.engine.collector import collector_paused


@pytest.fixture(autouse=True)
def enabled_afterwards():
    yield
    gc.enable()


def interrupt(number, work):
    """Interrupt the work before its instruction of this number. Returns the error, or None if the work ends first."""
    instructions, earlier = itertools.count(), sys.gettrace()

    def trace(frame, event, argument):
        frame.f_trace_opcodes = True
        if event in ("call", "opcode") and next(instructions) == number:
            raise KeyboardInterrupt
        return trace

    try:
        sys.settrace(trace)
        work()
    except KeyboardInterrupt as error:
        return error
    finally:
        sys.settrace(earlier)
    return None


@pytest.mark.parametrize("was_enabled", [True, False])
def test_ctrl_c_at_any_instruction(was_enabled):
    seen, errors = set(), []

    def work():
        with collector_paused(), collector_paused():
            seen.add(gc.isenabled())

    (gc.enable if was_enabled else gc.disable)()
    # The errors are kept, as by a notebook, so their frames are not cleared away.
    while error := interrupt(len(errors), work):
        errors.append(error)
        assert gc.isenabled() == was_enabled, f"at instruction {len(errors)}"
    assert len(errors) > 20 and seen == {False} and gc.isenabled() == was_enabled


def is_enabled_in_a_child():
    if not (child := os.fork()):
        os._exit(gc.isenabled())
    return bool(os.waitpid(child, 0)[1])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_has_the_programs_own_setting():
    with collector_paused():
        assert is_enabled_in_a_child() and not gc.isenabled()
    gc.disable()
    with collector_paused():
        assert not is_enabled_in_a_child()
