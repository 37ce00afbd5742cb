"""A program written against release 0.1.0 still finds everything that it used."""

import json
from pathlib import Path

import pytest

from tests.release import surface
from ucm.logger.output import configure_from_environment

RELEASED = json.loads(Path(__file__).with_name("0.1.0.json").read_text())


@pytest.mark.parametrize("kind", surface.LISTS)
def test_nothing_is_missing(kind, request):
    request.addfinalizer(configure_from_environment)  # The commands redirect the log.
    assert set(RELEASED[kind]) - set(surface.LISTS[kind]()) == set()
