"""Accepting an edit of a framework's text file, such as trainer_state.json, in a checkpoint that `attach` committed."""

from dataclasses import replace
from datetime import datetime, timezone

from ckptkit.errors import CorruptCheckpointError, DamageError, FormatError
from ckptkit.readers.checked_pruning import as_only_writer
from ckptkit.readers.scope import Scope
from ckptkit.readers.seals import describe_file
from ckptkit.readers.tools import json_files
from ckptkit.readers.tools.listing import Folder
from ckptkit.run import added_metrics, commit, names
from ckptkit.run.directory import Run
from ckptkit.run.formats import manifest
from ckptkit.run.formats.lineage import clock_at
from ckptkit.run.formats.manifest import FileRecord
from ckptkit.run.records import Committed
from ckptkit.run.verification import problems_in


def reseal(scope: Scope, record: Committed) -> list[FileRecord]:
    """Commit a checkpoint again with its editable files as they now are. It then goes before its older copies."""
    storage, lineage = record.storage, record.manifest.lineage
    assert lineage is not None
    with as_only_writer(Run(storage, names.split_slot(storage, record.path)[0]), trust_absence=True):
        if problems := problems_in(record, [each for each in record.files if not each.is_editable], scope.meter):
            raise CorruptCheckpointError(f"{record.path} is damaged beyond its text files ({DamageError(*problems)})")
        files = [_as_it_is(scope, record, each) if each.is_editable else each for each in record.manifest.files]
        clock = max(clock_at(datetime.now(timezone.utc)), record.clock + 1)
        renewed = replace(record.manifest, files=tuple(files), lineage=replace(lineage, clock=clock))
        data = manifest.dump(renewed)
        added_metrics.carry_over(record, replace(record, manifest=manifest.parse(data)).id)
        storage.write_bytes(storage.join(record.path, names.MANIFEST), data)
        commit.note_damage(storage, record.path, None)
        storage.sync_dir(record.path)  # the edit is reported as accepted next
    return files


def _as_it_is(scope: Scope, record: Committed, listed: FileRecord) -> FileRecord:
    with scope.session() as session:
        file = Folder(session, record.path).file(listed.name)
        try:
            json_files.read_object(file)
        except FormatError as error:
            raise CorruptCheckpointError(f"{file.path} could not be loaded as it is now: {error}") from None
        found = describe_file(file, listed.name)
    return replace(listed, size=found.size, blocks=found.blocks)
