"""What a backend keeps beside the pages, and what it tells of them."""

import subprocess
import sys

# In a process of its own, as in the agent: Mooncake's client takes over the one that loads it.
CHECKS = """
import os, sys
sys.path += sys.argv[2:]
from tests.support.remotes.client import Client, new_names

client, other = Client(sys.argv[1], cap=1 << 20), Client(sys.argv[1])
backend, large = client.backend, os.urandom(300 << 10)
backend.save_note(b'{"version": 1, "cleared": []}')
for name, data in [("fleet", b"old"), ("fleet", b"new"), ("r-1", large), ("000", b"x")]:
    backend.save_record(name, data)
backend.delete_record("000"), backend.delete_record("absent")
client.fill(100, batch=2)
stored, absent = *client.fill(1, size=1234), *new_names(1)
assert other.backend.sizes([stored, absent]) == [1234, 0]
cursor = ()
while cursor is not None:
    listed, cursor = backend.scan(cursor or None)
    assert backend.delete([each.name for each in listed]) == 0
assert [*map(other.backend.load_record, ["fleet", "r-1", "000"])] == [b"new", large, b""]
assert set(other.backend.record_names()) - {"terms"} == {"fleet", "r-1"}
assert b'"cleared": []' in other.backend.load_note()
os._exit(0)
"""


def test_records_outlast_eviction_and_deletion_and_sizes_are_told(remote):
    subprocess.run([sys.executable, "-c", CHECKS, remote.url, *sys.path], check=True)
    assert not remote.names()
