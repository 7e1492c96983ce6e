"""Checking every block of a checkpoint without keeping any."""

from collections.abc import Iterable

from ckptkit.errors import DamageError, Problem
from ckptkit.run.checked import CheckedFile, damaged_tensors, open_file
from ckptkit.run.formats.manifest import FileRecord
from ckptkit.run.records import Committed
from ckptkit.storage.parallel import for_each
from ckptkit.storage.progress import Meter


def check_files(record: Committed, meter: Meter) -> None:
    """Raise a DamageError with every problem of a checkpoint. A restore, in contrast, stops at the first."""
    if problems := problems_in(record, record.files, meter):
        raise DamageError(*problems)


def problems_in(record: Committed, files: Iterable[FileRecord], meter: Meter) -> list[Problem]:
    """What is wrong with these files of a checkpoint, of those that this copy should hold."""
    problems: list[Problem] = []
    for file in (each for each in files if each.name not in record.part.absent):
        try:
            with open_file(record, file) as checked:
                found = check_blocks(checked, meter)
                problems += found
                if not found:
                    checked.check_structure()
        except DamageError as damage:
            problems += damage.problems
    return problems


def check_blocks(file: CheckedFile, meter: Meter) -> list[Problem]:
    by_block: dict[int, Problem] = {}

    def check(index: int, buffer: memoryview) -> None:
        try:
            file.read_block(index, buffer)
        except DamageError as damage:
            by_block[index] = damage.problems[0]
        meter.advance(min(file.block_size, file.record.size - index * file.block_size))

    meter.expect(file.record.size)
    for_each(range(len(file.record.blocks)), check, file.buffer_size, file.threads)
    problems = [by_block[index] for index in sorted(by_block)]
    tensors = list(dict.fromkeys(name for problem in problems for name in problem.tensors))
    others = list(dict.fromkeys(problem for problem in problems if not problem.tensors))
    return others + ([damaged_tensors(file.name, tensors)] if tensors else [])
