"""Launchers that drop the environment, and would run the script for real.

This file is also a program: the stand-ins on a drilled command's PATH run it with their own command line.
"""

import os
import re
import shlex
import sys
from collections.abc import Sequence
from itertools import takewhile

_REMOTE = ("ssh", "rsh", "pdsh", "clush", "parallel-ssh", "kubectl", "sky", "modal")
_CONTAINED = ("docker", "docker-compose", "podman", "nerdctl")
_AS_ANOTHER_USER = ("sudo", "su", "runuser", "doas")
_DETACHED = ("sbatch", "qsub", "bsub", "condor_submit", "systemd-run", "tmux")
_CLEANING = r"-[eC]|--cleanenv|--containall|--compat"
_ON_OTHER_HOSTS = r"(-H|--?hosts?|--?hostfile|--?machinefile)(=.*)?"

# By program: a pattern for an argument that makes it drop the environment, or None if it always does.
LAUNCHERS: dict[str, str | None] = {
    **dict.fromkeys((*_REMOTE, *_CONTAINED, *_AS_ANOTHER_USER, *_DETACHED)),
    "env": r"-|-i|--ignore-environment|(-u|--unset=)?CKPTKIT_DRILL\w*",
    "srun": r"--export=(?!(?i:ALL)).*",
    "apptainer": _CLEANING,
    "singularity": _CLEANING,
    "mpirun": _ON_OTHER_HOSTS,
    "mpiexec": _ON_OTHER_HOSTS,
    "deepspeed": _ON_OTHER_HOSTS,
    "ray": "submit|exec",
}

_WRAPPERS = ("env", "nohup", "nice", "timeout", "time", "setsid", "stdbuf", "taskset", "numactl", "exec", "srun")
_SHELLS = ("sh", "bash", "dash", "zsh", "ksh")
_PYTHON = r"python[\d.]*"


def objection_to(command: Sequence[str], *, is_helper: bool = False) -> str | None:
    """Why this command must not run in a drill, if it must not. A helper is one that the script itself starts."""
    if not command:
        return None
    program, arguments = _name_of(command[0]), command[1:]
    if re.fullmatch(_PYTHON, program):
        options = takewhile(lambda each: each.startswith("-") and each not in ("-c", "-m"), arguments)
        flag = next((each for each in options if re.match("-[bBdiOPqsuvx]*[EIS]", each)), None)
        if flag and not is_helper:
            return f"`{program} {flag}` skips the start-up code that keeps its writes from real files. Leave {flag} out"
    elif program in _SHELLS and len(arguments) > 1 and re.fullmatch("-[a-z]*c", arguments[0]):
        return next(
            filter(None, (objection_to(each, is_helper=is_helper) for each in _commands_in(arguments[1]))), None
        )
    own = list(takewhile(lambda each: not _is_known(each), arguments))
    if program in LAUNCHERS:
        pattern = LAUNCHERS[program]
        # The first plain word after `env` is a program, and the options after that are not env's.
        options = takewhile(lambda each: program != "env" or bool(re.match("-|.*=|CKPTKIT", each)), own)
        culprits = [each for each in options if pattern and re.fullmatch(pattern, each)]
        if pattern is None or culprits:
            return (
                f"`{' '.join([program, *culprits[:1]])}` drops the environment, so what it starts would run for real. "
                "Start the drill inside it instead"
            )
    return objection_to(arguments[len(own) :], is_helper=is_helper) if program in _WRAPPERS else None


def _name_of(program: str) -> str:
    return os.path.basename(program).removesuffix(".exe")


def _is_known(word: str) -> bool:
    """Whether a word starts the command that a wrapper runs. What follows a script is the script's own."""
    name = _name_of(word)
    is_program = name in (*LAUNCHERS, *_WRAPPERS, *_SHELLS, "torchrun") or re.fullmatch(_PYTHON, name)
    return "=" not in word and bool(is_program or name.endswith((".py", ".sh")))


def _commands_in(line: str) -> list[list[str]]:
    """The simple commands of a line for the shell, without the variables that they set."""
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    try:
        words = list(lexer)
    except ValueError:  # the shell will say what is wrong with it
        return []
    commands: list[list[str]] = [[]]
    for word in words:
        if word in (";", "&", "&&", "|", "||", "("):
            commands.append([])
        elif commands[-1] or not re.match(r"\w+=", word):
            commands[-1].append(word)
    return commands


if __name__ == "__main__" and (objection := objection_to(sys.argv[1:], is_helper=True)):
    print(objection, end="")
    sys.exit(1)
