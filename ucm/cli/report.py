"""`ucm report`: hit rates and load times from server logs."""

from __future__ import annotations

import os
import re
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import click

from ucm.analysis.history import RequestHistory
from ucm.analysis.inputs import CHUNK_BYTES, DamagedArchive, display_name
from ucm.analysis.layout import Section, headline, history_section, html_page, report_sections
from ucm.analysis.logs import Summary, printable, read_log
from ucm.analysis.report import Report
from ucm.cli.common import (
    OUTPUT_FILE,
    Failure,
    console,
    count,
    json_option,
    print_json,
    read_progress,
    refuse_to_overwrite,
    table,
)

# What tells a rotated file from the others of its log, and one process's file from its host's.
_ROTATION = re.compile(r"(?:(?<=\.log)[-.][\d._-]*\d)?(?:\.(?:gz|zst|xz|bz2))?$")
_PROCESS = re.compile(r"((?:^|/)ucm-[^/]+)-\d+\.log$")
_NO_REQUESTS = (
    "No [CacheMatch] line was found. A server writes one for each request to its standard output, "
    "if ucm is on and UCM_LOG_LEVEL is info or debug."
)


@click.command()
@click.argument("logs", metavar="LOG...", nargs=-1, type=click.Path(exists=True, allow_dash=True))
@click.option("--request", "request_id", metavar="ID", help="Tell what happened to this request.")
@click.option("--html", type=OUTPUT_FILE, metavar="FILE", help="Also write a page of charts.")
@json_option
def command(
    logs: tuple[str, ...], request_id: str | None, html: Path | None, as_json: bool
) -> None:
    """Sum up hit rates, misses, time saved and load times from server logs.

    A LOG is a file, which may be compressed, a folder of files, or - for standard input. Lines may
    come in any order, with the prefixes or JSON of kubectl, Docker, journald or syslog. Other
    programs' lines are skipped, but a logged prompt that quotes one of ucm's lines counts as one.

    Each file counts as one server, which is shown beside the sum. The rotated files of a log count
    as one, and so do the files that one host wrote to UCM_LOG_PATH.

    A tier's tokens are those that were loaded from it. Their sum exceeds ucm's hits if a retracted
    request loads again, and falls short if a request is aborted. Staging times cover only the loads
    from SSD or remote. Percentiles are exact for 2,048 distinct values, and else within 0.5%.

    \b
    ucm report a.log a.log.1.gz b.log --html report.html
    kubectl logs my-pod | ucm report --request 3f2a9c
    """
    paths = _paths(logs)
    refuse_to_overwrite(html, paths)
    summary, sources = Summary(), _sources(paths)
    history = None if request_id is None else RequestHistory(request_id)
    warnings = _search(sources, history) if history else _read(sources, summary.scan)
    report = Report(history.summary if history else summary)
    if report.incomplete_lines:
        warnings.append(f"Skipped {count(report.incomplete_lines, 'line')} that lacked fields.")
    if not history and not report.total.hits.requests:
        warnings.append(_NO_REQUESTS)
    for warning in warnings:
        click.echo(f"Warning: {warning}", err=True)
    if history and not history.events:
        raise Failure(
            f"Request {history.token} is not in these logs. Give the 'id' of its reply, and the "
            "log of the server that answered."
        )
    if history:
        sections, notes = [history_section(history)], history.notes()
        if len(set(sources.values())) > 1:
            found_in = sorted({rank.source for rank in history.summary.ranks})
            notes.append(f"Its lines are in {', '.join(found_in)}.")
    else:
        sections, notes = report_sections(report), report.notes
    if as_json:
        print_json(report.as_json() | (history.as_json() if history else {}))
    else:
        _print(headline(report), sections, notes)
    if html:
        html.write_text(html_page(report, sections, notes + warnings), "utf-8", "replace")


def _paths(logs: tuple[str, ...]) -> list[str]:
    """Each file once, however often it is named."""
    if not logs and sys.stdin.isatty():
        raise click.UsageError("Name a log file, or pipe a log in.")
    paths: dict[str, str] = {}
    for log in logs or ["-"]:
        is_folder = log != "-" and os.path.isdir(log)
        files = sorted(str(p) for p in Path(log).iterdir() if p.is_file()) if is_folder else [log]
        for path in files:
            paths.setdefault(path if path == "-" else os.path.realpath(path), path)
    return list(paths.values())


def _sources(paths: list[str]) -> dict[str, str]:
    """A name for each file, which the files of one server share."""
    names = [os.path.abspath(path) for path in paths if path != "-"]
    folder = os.path.commonpath([os.path.dirname(name) for name in names]) if names else ""

    def name(path: str) -> str:
        short = display_name(path) if path == "-" else os.path.relpath(path, folder)
        return printable(os.fsencode(_PROCESS.sub(r"\1", _ROTATION.sub("", short))))

    return {path: name(path) for path in paths}


def _read(sources: dict[str, str], scan: Callable[[bytes, str], None]) -> list[str]:
    warnings = []
    with read_progress(list(sources)) as on_read:
        for path, source in sources.items():
            try:
                for text in read_log(path, on_read):
                    scan(text, source)
            except DamagedArchive as error:
                warnings.append(f"{error} The lines before the damage are counted.")
    return warnings


def _search(sources: dict[str, str], history: RequestHistory) -> list[str]:
    """A reply's id may lead to another, so what came through a pipe waits in a nameless file."""
    files = {path: name for path, name in sources.items() if path != "-" and os.path.isfile(path)}
    piped = {name for path, name in sources.items() if path not in files}
    with ExitStack() as stack:
        spools = {name: stack.enter_context(tempfile.TemporaryFile()) for name in piped}

        def scan(text: bytes, source: str) -> None:
            history.scan(text, source)
            if source in spools and not history.events:
                spools[source].write(text)

        warnings = _read(sources, scan)
        if history.follow_aliases():
            _read(files, history.scan)
            for source, spool in spools.items():
                spool.seek(0)
                while lines := spool.readlines(CHUNK_BYTES):
                    history.scan(b"".join(lines), source)
    return warnings


def _print(first_line: str, sections: list[Section], notes: list[str]) -> None:
    out = console()
    out.print(first_line)
    for one in sections:
        rows = table(*one.columns)
        for cells in one.rows:
            rows.add_row(*cells)
        out.print(f"\n{one.title}", style="bold")
        out.print(rows)
    for note in notes:
        out.print(f"\n{note}")
