"""A process that is forked while ckptkit's threads are at work, as a loader's workers are, inherits no held lock."""

import json

import pytest

from tests.support import run_python

SAVES = """
    import json, os, signal, sys, threading, torch, ckptkit
    manager_class, (directory, mirror, options) = ckptkit.CheckpointManager, sys.argv[1:]
    torch.set_num_threads(1)
    state = {"model": torch.nn.Linear(2, 2)}
    state["optimizer"] = torch.optim.Adam(state["model"].parameters())
    def save_twice(name):
        rules = [ckptkit.Last(1), ckptkit.Best("loss", "min")]
        places = {"mirror": f"{mirror}/{name}-copy", "storage_options": json.loads(options)}
        with manager_class(f"{directory}/{name}", keep=rules, **places) as manager:
            for step in (1, 2):
                manager.save_async(step, state, metrics={"loss": 1 / step})
        return manager_class(f"{directory}/{name}", **places)
"""


def test_no_thread_imports_a_module_which_a_child_forked_then_could_never_import(tmp_path, place):
    code = """
    class Watcher:
        def find_spec(self, name, *arguments):
            if threading.current_thread() is not threading.main_thread():
                print(name)
    sys.meta_path.insert(0, Watcher())
    save_twice("mirrored")
    directory = mirror
    save_twice("direct")
    """
    assert run_python(SAVES + code, tmp_path, place.root, json.dumps(place.options)) == ""


@pytest.mark.parametrize(
    "callers", [pytest.param("functools.py", id="caches"), pytest.param("", id="all", marks=pytest.mark.slow)]
)
def test_a_child_forked_in_any_function_of_the_threads_can_save_and_restore(tmp_path, callers):
    code = f"""
    statuses, parent = {{}}, os.getpid()
    def fork(code):
        if (child := os.fork()) == 0:
            try:
                threading.setprofile(None)
                signal.alarm(20)
                os._exit(save_twice(os.getpid()).restore(state).step != 2)
            finally:
                os._exit(1)
        statuses[code] = os.waitpid(child, 0)[1]
    def pause_for_a_fork(frame, event, argument):
        code = frame.f_code
        is_chosen = event == "call" and frame.f_back and frame.f_back.f_code.co_filename.endswith({callers!r})
        if is_chosen and code.co_filename.startswith(ckptkit.__path__[0]) and code not in statuses:
            statuses[code] = None
            # Another thread forks, since the one that does keeps its locks.
            forking = threading.Thread(target=lambda: (sys.setprofile(None), fork(code)))
            forking.start(), forking.join()
    threading.setprofile(pause_for_a_fork)
    save_twice("parent")
    print(json.dumps([len(statuses), [str(code) for code, status in statuses.items() if status]]))
    """
    forks, stuck = json.loads(run_python(SAVES + code, tmp_path, "memory://mirror", "null"))
    assert forks > 5 and not stuck
