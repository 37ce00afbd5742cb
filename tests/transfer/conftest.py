import functools
from types import SimpleNamespace

import pytest
import torch

from tests.gpu.cases import Tier, plain_pool
from tests.support.fake_gpu import FakeGpu
from ucm.transfer import open_copier

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def one_torch_thread():
    """These tensors are tiny, and OpenMP threads would spin against the copy threads."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def gpu():
    return FakeGpu()


@pytest.fixture(params=["native", "torch", "cuda", "cuda-bounce", "torch-on-gpu"])
def path(request, gpu):
    """Each copy path: its name, how to open it, and the kind of tier that selects it."""
    name = request.param.removesuffix("-on-gpu")
    opener = open_copier if request.param in ("native", "torch") else gpu.open
    return SimpleNamespace(
        name=name,
        open=functools.partial(opener, copy_path=name.removesuffix("-bounce")),
        is_tmpfs=name != "cuda-bounce",
    )


@pytest.fixture
def pool():
    return plain_pool(CPU)


@pytest.fixture
def tier():
    return Tier()


@pytest.fixture
def copier(path, pool):
    """An open copier of each path, with its tier as `copier.tier`."""
    tier = Tier(is_tmpfs=path.is_tmpfs)
    copier = path.open([pool.layout], tier.host, 4)
    assert copier.name == path.name
    copier.tier = tier
    yield copier
    copier.close()
