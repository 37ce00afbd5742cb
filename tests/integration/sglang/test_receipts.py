"""A receipt reaches the client that asked for it, and no other."""

from types import SimpleNamespace

import pytest

pytest.importorskip("sglang")

from sglang.srt.managers.tokenizer_manager import TokenizerManager

from ucm.config.settings import RECEIPT
from ucm.integration.sglang import wishes


def test_the_other_replies_of_its_batch_show_nothing_of_it():
    receipt = {"stored_tokens": 64}
    batch = {RECEIPT: [[None, None], [receipt]], "of_the_model": [[1, 2], [3]]}
    replies = [{}, {}]
    for index, reply in enumerate(replies):
        state = SimpleNamespace(customized_info_accumulated={}, customized_info_reported_keys=set())
        original = TokenizerManager.update_request_meta_info
        wishes.hand_out(original, TokenizerManager, reply, state, batch, index, None)
    assert replies == [{"of_the_model": [1, 2]}, {RECEIPT: [receipt], "of_the_model": [3]}]
