"""`ucm report`: hit rates and load times from server logs."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from pathlib import Path

import click

from ucm.analysis.inputs import DamagedArchive
from ucm.analysis.layout import Section, headline, history_section, html_page, report_sections
from ucm.analysis.logs import Summary, read_log
from ucm.analysis.report import Report, RequestHistory, miss_advice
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

    A tier's tokens are those that were loaded from it. Their sum exceeds ucm's hits if a retracted
    request loads again, and falls short if a request is aborted. Staging times cover only the loads
    from SSD or remote. Percentiles are exact for 2,048 distinct values, and else within 0.5%.

    \b
    ucm report server.log server.log.1.gz --html report.html
    kubectl logs my-pod | ucm report --request 3f2a9c
    """
    paths = _paths(logs)
    refuse_to_overwrite(html, paths)
    summary = Summary()
    history = None if request_id is None else RequestHistory(request_id, summary)
    warnings = _read(paths, history.scan if history else summary.scan)
    report = Report(summary)
    if report.incomplete_lines:
        warnings.append(f"Skipped {count(report.incomplete_lines, 'line')} that lacked fields.")
    if not history and not report.total.hits.requests:
        warnings.append(_NO_REQUESTS)
    for warning in warnings:
        click.echo(f"Warning: {warning}", err=True)
    if history and not history.events:
        raise Failure(
            f"Request {history.token} is not in these logs. Use the 'id' of its response, "
            "which in SGLang is the request's 'rid'."
        )
    if history:
        sections, notes = [history_section(history)], history.notes()
    else:
        sections, notes = report_sections(report), miss_advice(report.total.misses)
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


def _read(paths: list[str], scan: Callable[[bytes], None]) -> list[str]:
    warnings = []
    with read_progress(paths) as on_read:
        for path in paths:
            try:
                for text in read_log(path, on_read):
                    scan(text)
            except DamagedArchive as error:
                warnings.append(f"{error} The lines before the damage are counted.")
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
