"""What each release showed its users and what it stored, in a folder for each release.

A release records these itself. Run the three scripts from a built checkout of it, and never rewrite
what they made:

    PYTHONPATH=. .venv/bin/python PATH/TO/surface.py > FOLDER/surface.json
    PYTHONPATH=. .venv/bin/python PATH/TO/record_store.py FOLDER/store.tar.gz
    PYTHONPATH=. .venv/bin/python PATH/TO/record_server.py FOLDER/sglang.tar.gz    # and vllm.tar.gz
"""

import tarfile
from pathlib import Path

HERE = Path(__file__).parent
RELEASES = ("0.1.0", "0.2")


def unpack(release, name, folder):
    with tarfile.open(HERE / release / f"{name}.tar.gz") as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
            (folder / member.name).write_bytes(archive.extractfile(member).read())
    return folder


def pack(folder, target):
    with tarfile.open(target, "x:gz") as archive:
        archive.add(folder, ".", filter=lambda m: m.replace(uname="", gname="", deep=False))
