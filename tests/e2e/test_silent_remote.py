"""A hit in RAM asks the remote for more. The log says so when a frozen Redis never answers."""

import pytest

from tests.support import models
from tests.support.logs import wait_until
from tests.support.remotes import Redis
from tests.support.server import Folders
from tests.support.shared_servers import on
from tests.support.stores import SECRET


@pytest.mark.long
@on("tp1", "vllm_tp1")
@pytest.mark.parametrize("deadline", ["auto", 300])
def test_a_request_that_goes_on_without_the_remotes_answer_says_so(server, deadline):
    with Redis() as redis, Folders(disk_size=0) as folders:
        settings = {"UCM_REMOTE_URL": redis.url, "UCM_SECRET": SECRET}
        settings |= {"UCM_STAGE_TIMEOUT_MS": deadline, "UCM_STALL_TIMEOUT_MS": 60_000}
        server.reopen(folders=folders, **settings)
        wait_until(lambda: server.generate(models.prompt(600), 1) and redis.pages(), "an upload")
        for _ in range(3):
            server.generate(ids := models.prompt(600), 1)
        server.inject("from ucm.logger.logger import forget_repeats; forget_repeats()")
        with redis.stalled():
            for more in (40, 1500):  # The longer one gets a head.
                server.flush()
                reply = server.generate(ids + models.prompt(more), 1)
                (match,) = server.log.wait("CacheMatch", request_id=reply.rid)
                (line,) = server.log.wait("CacheStage", request_id=reply.rid)
                assert line["reason"] == match["miss"] in ("timeout", "slower")
                assert line["wanted_tokens"] > line["staged_tokens"] == reply.cached_tokens == 592
        server.reset()
