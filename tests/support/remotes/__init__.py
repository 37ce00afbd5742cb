"""Real remotes on loopback, for tests and benchmarks. `base.Remote` says what each can do."""

import os
import pkgutil

from tests.support.remotes.base import Unavailable
from tests.support.remotes.folders import ExampleDatabase, SharedFolder
from tests.support.remotes.minio import Minio
from tests.support.remotes.mooncake import Mooncake, have_mooncake, loopback_library
from tests.support.remotes.redis import Redis

__all__ = [
    "KINDS",
    "ExampleDatabase",
    "Minio",
    "Mooncake",
    "Redis",
    "SharedFolder",
    "have_mooncake",
    "long_but",
    "loopback_library",
    "open_remote",
    "with_remotes",
]

KINDS = {
    "file": SharedFolder,
    "mooncake": Mooncake,
    "s3": Minio,
    "redis": Redis,
    "example": ExampleDatabase,
}
if other := os.environ.get("UCM_TEST_REMOTE"):
    KINDS["other"] = pkgutil.resolve_name(other)


def long_but(*kinds):
    """Every kind of remote as a parameter, of which only these run without --long."""
    import pytest

    return [pytest.param(k, marks=() if k in kinds else pytest.mark.long) for k in KINDS]


def with_remotes(*kinds, fixture="remote"):
    import pytest

    return pytest.mark.parametrize(fixture, long_but(*kinds), indirect=True)


def open_remote(kind, size_bytes=128 << 20, **options):
    """For tests: skips where the server is not installed, or fails if that is in CI."""
    try:
        return KINDS[kind](size_bytes, **options)
    except Unavailable as error:
        error.end_test()
