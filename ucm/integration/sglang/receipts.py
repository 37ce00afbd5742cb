"""The way of a receipt from SGLang's scheduler to the client.

SGLang carries a request's `customized_info` to its front end. Its OpenAI routes drop that, so the
receipt goes on as a header of the response.
"""

from __future__ import annotations

from typing import Any

from ucm.cache.base import Cache
from ucm.config.settings import RECEIPT
from ucm.integration.sglang.offers import keys_up_to
from ucm.integration.sglang.pools.base import PoolSet
from ucm.integration.sglang.ticket import ticket_of
from ucm.integration.sglang.votes import lookup_transfers
from ucm.telemetry.faults import contained


@contained("a receipt", None)
def attach_receipt(cache: Cache, pools: PoolSet, wrapper: Any, req: Any) -> None:
    """Call it after the request's match for admission, and before that is reported."""
    # A prefill server fails a request whose information it has no room to hand over.
    if req.customized_info is not None or req.bootstrap_room is not None:
        return
    tree, ticket = wrapper.cache, ticket_of(req)
    on_device = req.prefix_len if ticket.sought is None else ticket.sought.device_tokens
    keys = [*keys_up_to(tree, req.last_node)[: on_device // tree.page_size]] if on_device else []
    keys += ticket.sought.keys if ticket.sought else ()
    has_windows = keys and cache.requests.has_windows
    prompt = pools.prefix(lookup_transfers(wrapper, keys) if has_windows else (), keys)
    receipt = cache.requests.receipt(ticket, prompt)
    for component in wrapper._components:
        if receipt and component.component_type.name == "MAMBA":  # A hit ends only on its grid.
            end = max(len(keys) * tree.page_size, ticket.prompt_tokens - 2)
            grid = component.mamba_checkpoint_grid
            receipt["is_whole"] |= receipt["stored_tokens"] >= end - end % grid
    req.customized_info = {RECEIPT: [receipt]}
