"""The distributions build, and work when installed away from the checkout."""

import os
import re
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def test_the_extensions_use_only_the_stable_abi():
    """A build by Python 3.11 allows more, so it would not show that later versions fail."""
    flags = ["-DPy_LIMITED_API=0x030b0000", "-I", sysconfig.get_path("include")]
    command = ["c++", "-E", "-dD", *flags, "-x", "c++", "-"]
    header = subprocess.check_output(command, input="#include <Python.h>", text=True)
    name = re.compile(r"\b_?Py[A-Z_]\w+")
    # The header defines these macros, although they expand to names outside the stable ABI.
    stable = {found for found in name.findall(header) if "Sequence_Fast_" not in found}
    sources = [path for path in (ROOT / "csrc").rglob("*") if path.suffix in (".cpp", ".h")]
    used = {found for path in sources for found in name.findall(path.read_text())}
    assert used and not used - stable


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the sdist, which shows that the sdist is complete."""
    out = tmp_path_factory.mktemp("dist")
    subprocess.run([ROOT / "scripts/dist", sys.executable, out], check=True)
    assert len(list(out.glob("ucm_linker-*.tar.gz"))) == 1
    [built] = out.glob("ucm_linker-*.whl")
    return built


def install(folder, *requirements, borrow):
    """A new environment. With `borrow` it sees this one's SGLang, but not its editable ucm."""
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([folder / "bin/pip", "install", "-q", *requirements], check=True)
    if borrow:
        [site] = folder.glob("lib/*/site-packages")
        (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "bin"


@pytest.mark.long
def test_the_wheel_is_portable_and_complete_and_links_no_framework(wheel, tmp_path):
    abi = "cp311-cp311" if sys.version_info < (3, 12) else "cp312-abi3"
    assert f"-{abi}-manylinux_" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        archive.extractall(tmp_path)
    needed = {"kernels.cu", "buffer.h", "page.html", "LICENSE", "py.typed"}
    assert needed <= {Path(name).name for name in names}
    assert not [name for name in names if name.endswith(".pth")]
    extensions = list(tmp_path.rglob("*.so"))
    assert len(extensions) == 4
    linked = subprocess.check_output(["ldd", *extensions], text=True)
    assert "libtorch" not in linked and "libcud" not in linked


@pytest.mark.long
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_from_an_installed_copy(wheel, source, tmp_path):
    requirement = wheel if source == "wheel" else f"git+file://{ROOT}"
    commands = install(tmp_path / "env", requirement, borrow=True)
    where = [commands / "python", "-c", "import ucm; print(ucm.__file__)"]
    assert str(tmp_path) in subprocess.check_output(where, cwd=tmp_path, text=True)
    path = os.pathsep.join([os.environ["PATH"], str(Path(sys.executable).parent)])
    subprocess.run(
        [commands / "ucm", "demo"], cwd=tmp_path, env=os.environ | {"PATH": path}, check=True
    )


@pytest.mark.long
def test_the_same_wheel_copies_under_another_torch_also_from_inside_a_checkout(wheel, tmp_path):
    commands = install(tmp_path / "env", wheel, "torch==2.13.0", borrow=False)
    subprocess.run(["git", "clone", "-q", ROOT, tmp_path / "checkout"], check=True)
    skipped = [f"--skip={check}" for check in ("sglang", "plugin", "disk")]
    for cwd in (tmp_path, tmp_path / "checkout"):
        doctor = [commands / "python", "-m", "ucm", "doctor", "--json", *skipped]
        assert "native" in subprocess.check_output(doctor, cwd=cwd, text=True)
        subprocess.run([commands / "python", ROOT / "examples/store_api.py"], cwd=cwd, check=True)
