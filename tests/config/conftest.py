import pytest

from ucm.config import SettingsError, read_settings
from ucm.store import folders
from ucm.units import GIB


@pytest.fixture(autouse=True)
def roomy_disk(request, monkeypatch):
    """The defaults depend on free space. Only their own tests may see this machine's."""
    if request.path.name != "test_tiers.py":
        monkeypatch.setattr(folders, "usable_bytes", lambda *_: 4096 * GIB)


@pytest.fixture
def file_systems(monkeypatch):
    """Folders that are to look mounted from a given kind of file system; the rest are ext4."""
    kinds = {}

    def file_system_type(folder):
        return next((kind for top, kind in kinds.items() if folder.is_relative_to(top)), "ext4")

    monkeypatch.setattr(folders, "file_system_type", file_system_type)
    return kinds


@pytest.fixture
def read(tmp_path, file_systems):
    """Settings from the given extra config, YAML (text or bytes) and variables alone."""

    def read(extra=None, yaml=None, **variables):
        environ = {"HOME": str(tmp_path / "home"), "UCM_HOST_PATH": str(tmp_path / "shm")}
        if yaml is not None:
            file = tmp_path / "ucm.yaml"
            file.write_bytes(yaml.encode() if isinstance(yaml, str) else yaml)
            environ["UNIFIEDCACHE_CONFIG_FILE"] = str(file)
        return read_settings(extra, environ | variables)

    return read


@pytest.fixture
def refusal(read):
    def refusal(*args, **kwargs):
        with pytest.raises(SettingsError) as caught:
            read(*args, **kwargs)
        return str(caught.value)

    return refusal
