import io
import logging
import logging.handlers
import os
import re
import subprocess
import sys
import threading

import pytest

from ucm.logger import configure, init_logger, quick_info, to_stderr
from ucm.logger.output import configure_from_environment

LINE = re.compile(
    r"\[\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{6}\]\[UC\]\[(?P<level>[DIWEC])\] (?P<text>.*) "
    r"\[(?P<pid>\d+),(?P<tid>\d+)\]\[(?P<file>[^:]+):(?P<line>\d+),(?P<function>[^]]+)\]"
)
logger = init_logger("ucm.tests.output")


def events(text):
    return [LINE.fullmatch(line).groupdict() for line in text.splitlines()]


def python(code, **variables):
    environ = {k: v for k, v in os.environ.items() if not k.startswith(("UCM_", "UC_"))}
    code = "from ucm.logger import *\nlog = init_logger('ucm.child')\n" + code
    done = subprocess.run(
        [sys.executable, "-c", code], env=environ | variables, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.mark.parametrize("method", ["warning", "warning_once", "warning_limit"])
def test_a_line_names_its_caller(capsys, method):
    getattr(logger, method)("%d%% of %s", 5, "it")
    line = sys._getframe().f_lineno - 1
    assert events(capsys.readouterr().out) == [
        {
            "level": "W",
            "text": "5% of it",
            "pid": str(os.getpid()),
            "tid": str(threading.get_native_id()),
            "file": "test_output.py",
            "line": str(line),
            "function": "test_a_line_names_its_caller",
        }
    ]


@pytest.mark.parametrize(
    ("level", "fallback", "letters"),
    [
        ("", "", "IWEC"),
        ("DEBUG", "", "DIWEC"),
        ("Warn", "", "WEC"),
        ("warning", "debug", "WEC"),
        ("err", "", "EC"),
        ("", "error", "EC"),
        ("critical", "", "C"),
        ("OFF", "", ""),
        ("nonsense", "", "IWEC"),
    ],
)
def test_level_from_the_environment(capsys, monkeypatch, level, fallback, letters):
    monkeypatch.setenv("UCM_LOG_LEVEL", level)
    monkeypatch.setenv("UC_LOGGER_LEVEL", fallback)
    configure_from_environment()
    for say in (logger.debug, logger.info, logger.warning, logger.error, logger.critical):
        say("x")
    assert "".join(event["level"] for event in events(capsys.readouterr().out)) == letters


def test_an_event_with_a_traceback_is_one_line_in_one_write(monkeypatch):
    writes = []

    class Pipe(io.RawIOBase):
        def writable(self):
            return True

        def write(self, data):
            writes.append(bytes(data))
            return len(data)

    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(Pipe(), "ascii", write_through=True))
    try:
        raise ValueError("two\nlines")
    except ValueError:
        logger.exception("a\r\nb\u2028c\x1b[0m é \udcff")
    (written,) = writes
    (event,) = events(written.decode())
    assert event["text"].startswith(r"a\r\nb\u2028c\x1b[0m \xe9 \udcff\nTraceback")
    assert event["text"].endswith(r"ValueError: two\nlines")


def test_loggers_are_standard_and_under_ucm():
    early = logging.getLogger("ucm.tests.early")
    assert init_logger("ucm.tests.early") is early
    assert init_logger("ucmish").name == "ucm.ucmish"
    assert not isinstance(logging.getLogger("tests.elsewhere"), type(early))


def test_the_host_programs_logging_neither_repeats_nor_silences_lines():
    out = python(
        "import logging, logging.config, sys\n"
        "logging.basicConfig(level='DEBUG', stream=sys.stdout, force=True)\n"
        "log.debug('hidden'); log.info('one')\n"
        "logging.basicConfig(level='ERROR', force=True)\n"
        "log.info('two')\n"
        "logging.config.dictConfig({'version': 1})\n"
        "configure(); configure(); log.info('three')\n"
        "assert not {'pydantic', 'yaml', 'numpy', 'torch'} & set(sys.modules)"
    )
    assert [event["text"] for event in events(out)] == ["one", "two", "three"]


def test_a_forked_child_has_its_own_file_and_repeats(tmp_path):
    out = python(
        "import os\n"
        "log.info_once('hello')\n"
        "if os.fork() == 0:\n"
        "    log.info_once('hello'); log.info('child'); os._exit(0)\n"
        "os.wait(); log.info_once('hello'); log.info('parent')",
        UCM_LOG_PATH=str(tmp_path / "new"),
    )
    assert [event["text"] for event in events(out)] == ["hello", "hello", "child", "parent"]
    files = {path.name: events(path.read_text()) for path in (tmp_path / "new").iterdir()}
    assert sorted([event["text"] for event in found] for found in files.values()) == [
        ["hello", "child"],
        ["hello", "parent"],
    ]
    assert all(name.endswith(f"-{found[0]['pid']}.log") for name, found in files.items())


@pytest.mark.parametrize("max_files", [1, 3])
def test_files_rotate_within_their_cap(tmp_path, max_files):
    configure(path=tmp_path, max_files=max_files, max_size_bytes=1024)
    for number in range(100):
        logger.info("line %d", number)
    sizes = [path.stat().st_size for path in tmp_path.iterdir()]
    assert len(sizes) == max_files
    assert max(sizes) <= 1024
    assert events(next(tmp_path.glob("*.log")).read_text())[-1]["text"] == "line 99"


def test_a_log_folder_that_fails_is_reported_once_and_used_when_it_is_back(tmp_path, capsys):
    (tmp_path / "logs").write_text("")
    configure(path=tmp_path / "logs")
    logger.info("first")
    logger.info("second")
    (tmp_path / "logs").unlink()
    logger.info("third")
    out, err = capsys.readouterr()
    assert [event["level"] for event in events(out)] == ["I", "W", "I", "I"]
    assert "UCM_LOG_PATH" in out
    assert err == ""
    assert "third" in next((tmp_path / "logs").iterdir()).read_text()


def test_a_closed_stdout_does_not_fail_the_caller(tmp_path, monkeypatch):
    configure(path=tmp_path)
    closed = io.StringIO()
    closed.close()
    monkeypatch.setattr(sys, "stdout", closed)
    logger.info("kept")
    assert "kept" in next(tmp_path.iterdir()).read_text()


def test_lines_go_to_stderr_only_while_asked(capsys):
    with to_stderr():
        logger.info("aside")
    logger.info("usual")
    out, err = capsys.readouterr()
    assert [event["text"] for event in events(out) + events(err)] == ["usual", "aside"]
    assert len(events(err)) == 1


@pytest.mark.parametrize("has_listener", [False, True])
def test_a_quick_line_is_like_any_other(capsys, monkeypatch, has_listener):
    heard = logging.handlers.BufferingHandler(10)
    if has_listener:
        monkeypatch.setattr(logger.parent, "handlers", [*logger.parent.handlers, heard])
    quick_info(logger, "100% of\ntwo"), logger.info("100% of\ntwo")
    quick, usual = events(capsys.readouterr().out)
    assert quick == usual and len(heard.buffer) == 2 * has_listener
    configure("warning")
    quick_info(logger, "unseen")
    assert capsys.readouterr().out == ""
