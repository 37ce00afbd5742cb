"""Whatever a release's manual showed still exists, and today's manual still shows it."""

import json

import pytest

from tests.release import surface
from tests.release.samples import HERE, RELEASES
from ucm.config import read_settings
from ucm.logger.output import configure_from_environment


@pytest.mark.parametrize("kind", surface.LISTS)
def test_nothing_is_missing(kind, request):
    request.addfinalizer(configure_from_environment)  # The commands redirect the log.
    lists = [json.loads((HERE / release / "surface.json").read_text()) for release in RELEASES]
    released = {entry for each in lists for entry in each[kind]}
    assert released - set(surface.LISTS[kind]()) == set()
    assert surface.undocumented(kind, released, HERE.parents[1]) == []


@pytest.mark.parametrize("variable", ["UNIFIEDCACHE_CONFIG_FILE", "UCM_CONFIG_FILE"])
def test_the_other_spellings_of_settings(variable, tmp_path):
    (tmp_path / "ucm.yaml").write_text("namespace: 010\n")
    path = str(tmp_path / "ucm.yaml")
    settings = read_settings(environ={variable: path, "UC_LOGGER_LEVEL": "DEBUG"})
    assert (settings.namespace, settings.log_level) == ("010", "debug")
    for key in (variable, "config_file"):
        assert read_settings({key: path}, environ={}).namespace == "010"
