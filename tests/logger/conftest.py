import pytest

from ucm.logger.logger import forget_repeats
from ucm.logger.output import configure, configure_from_environment


@pytest.fixture(autouse=True)
def fresh_logging():
    forget_repeats()
    configure()
    yield
    forget_repeats()
    configure_from_environment()
