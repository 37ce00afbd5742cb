"""Ties a reply's id to its requests in the log, where a route makes that id up by itself.

SGLang does so for Anthropic's messages, among others, whereas vLLM names every request after its
reply. `ucm report --request` reads the lines.
"""

from __future__ import annotations

import re

from ucm.logger import escape, init_logger

logger = init_logger(__name__)

# Only an id with random digits is the engine's own. A reply may also repeat its client's ids.
_ID = re.compile(rb'"id": ?"([a-z_-]{0,20}[0-9a-f]{16,64})"')
_HEAD_BYTES = 256


class Reply:
    """What one use of a route has sent to the scheduler, and how its response begins."""

    def __init__(self) -> None:
        self.request_ids: list[str] = []
        self.head = b""

    def log(self, body: bytes = b"") -> None:
        """Call it with the first part of the response, and when the route has ended."""
        self.head = self.head or body[:_HEAD_BYTES]
        if self.request_ids and (found := _ID.search(self.head)):
            reply_id, request_ids, self.request_ids = found[1].decode(), self.request_ids, []
            if reply_id not in request_ids:
                for each in request_ids:
                    logger.info("[CacheReply] reply_id=%s request_id=%s", reply_id, escape(each))
