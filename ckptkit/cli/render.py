"""Reports as text and as JSON."""

import os
import sys
from dataclasses import asdict
from typing import Any

import click

from ckptkit.audit import Item, Report
from ckptkit.formats.manifest import metrics_to_json
from ckptkit.progress import size_text

_COLOURS = {"ok": "green", "damaged": "red", "unreadable": "red"}


def printable(text: str) -> str:
    """Names come from files, and must not reach the terminal as control codes."""
    escaped = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    encoding = sys.stdout.encoding or "ascii"
    return escaped.encode(encoding, "backslashreplace").decode(encoding)


def as_text(report: Report) -> str:
    names = [printable(os.path.basename(item.path)) for item in report.items]
    width = max(map(len, names))
    lines = []
    for name, item in zip(names, report.items, strict=True):
        status, details = str(item.status), printable(_details(item, name))
        if not os.environ.get("NO_COLOR"):
            status = click.style(status, fg=_COLOURS.get(item.status, "yellow"))
        lines.append(f"{name:<{width}}  {status}{' ' * (12 - len(item.status))}{details}".rstrip())
    if report.quick:
        lines.append("Quick check: sizes only. Run without --quick to compare checksums.")
    return "\n".join([*lines, _conclusion(report)])


def as_json(report: Report) -> dict[str, Any]:
    return {
        "path": report.path,
        "ok": report.ok,
        "quick": report.quick,
        "resume_from": report.resume_from and _item_as_json(report.resume_from),
        "items": [_item_as_json(item) for item in report.items],
    }


def _item_as_json(item: Item) -> dict[str, Any]:
    fields = asdict(item)
    if item.checkpoint:
        fields["checkpoint"]["created"] = item.checkpoint.created.isoformat()
        fields["checkpoint"]["metrics"] = metrics_to_json(item.checkpoint.metrics)
    return fields


def _details(item: Item, name: str) -> str:
    if item.problems:
        return "; ".join(problem.message if problem.file == name else str(problem) for problem in item.problems)
    if item.note or not item.checkpoint:
        return item.note
    kind = "weights only" if item.checkpoint.weights_only else "full"
    return f"{kind}, {size_text(item.checkpoint.size)}" + (", has NaN" if item.checkpoint.has_nan else "")


def _conclusion(report: Report) -> str:
    chosen = report.resume_from
    if chosen is None:
        if any(item.status == "unreadable" for item in report.items):
            return "A resume will fail until the unreadable checkpoint can be read."
        if any(item.is_sound for item in report.items):
            return "Nothing to resume from: only weights are intact. ckptkit.load_weights reads them."
        if all(item.status == "incomplete" for item in report.items):
            return "There is no checkpoint here: no save has finished."
        return "Nothing here is intact."
    name = printable(os.path.basename(chosen.path))
    if chosen.checkpoint is None:
        return f"ckptkit.load will use {name}."
    if chosen.path == report.path:
        return f"A run can resume from step {chosen.step}."
    return f"A resume will use step {chosen.step} ({name})" + (", which has NaN." if chosen.checkpoint.has_nan else ".")
