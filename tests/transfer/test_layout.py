import numpy as np
import pytest
import torch

from ucm.transfer import Buffer, MappedTier, Move, PoolLayout, open_copier


def test_a_part_is_layer_major_and_keeps_the_order_within_a_layer():
    widths = {"v1": (1, 8), "k0": (0, 4), "v0": (0, 2), "k3": (3, 1)}
    buffers = [Buffer.from_page_rows(torch.zeros(5, n), layer) for layer, n in widths.values()]
    layout = PoolLayout("kv", buffers, 1)
    assert layout.starts == (0, 16, 24, 56, 60)
    assert [list(layout.buffers_in(range(i, i + 1))) for i in range(4)] == [[0, 1], [2], [], [3]]


def test_contiguous_rows_merge_into_one_run():
    def shape(heads):
        tensor = torch.zeros(128, heads, 128, dtype=torch.bfloat16)
        return Buffer.from_token_rows(tensor, 0, 64, parts=heads).view.shape

    assert shape(8) == (2, 8, 64, 256)
    assert shape(1) == (2, 1, 1, 64 * 256)


@pytest.mark.parametrize("tp", [2, 4, 8])
def test_parts_stored_at_tp_1_load_at_any_tp(tier, tp):
    def move_with_copier(tensors, offsets):
        parts = tensors.shape[2]
        buffers = [Buffer.from_token_rows(t, i, 4, parts=parts) for i, t in enumerate(tensors)]
        layout = PoolLayout("kv", buffers, 4)
        return [Move(layout, torch.arange(8), offsets)], open_copier([layout], tier.host, 3)

    whole, offsets = torch.randn(3, 8, 8, 16), np.arange(1, 17).reshape(2, 8) * 4096
    moves, copier = move_with_copier(whole, offsets)
    copier.offload(moves, copier.fence())
    for expected, columns in zip(whole.chunk(tp, 2), np.split(offsets, tp, 1), strict=True):
        rank = torch.zeros(expected.shape)
        moves, copier = move_with_copier(rank, columns)
        assert copier.load(moves, copier.fence()).finish()
        assert torch.equal(rank, expected)


def test_a_tensor_of_one_value_per_token_is_a_buffer():
    assert Buffer.from_token_rows(torch.zeros(9), 0, 4).view.shape == (2, 1, 1, 16)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Buffer.from_token_rows(torch.zeros(8, 3, 4), 0, 4, parts=2), "2 equal parts"),
        (lambda: Buffer.from_token_rows(torch.zeros(3, 4), 0, 4), "has no page"),
        (lambda: Buffer.from_token_rows(torch.zeros(3, 4), 0, 0), "page_size"),
        (lambda: Buffer.from_page_rows(torch.zeros(3, 4), 0, part_dim=0), "inner dimension"),
        (lambda: Buffer.from_page_rows(torch.zeros(3, 4, 5).mT, 0), "memory order"),
        (lambda: Buffer.from_page_rows(torch.zeros(3, 4), -1), "negative"),
        (lambda: Buffer(torch.zeros(1, 1, 1, 4), 0), "uint8"),
        (lambda: PoolLayout("kv", [], 4), "at least one buffer"),
        (
            lambda: PoolLayout(
                "kv", [Buffer.from_page_rows(torch.zeros(3, 4), 0, parts=n) for n in (1, 2)], 1
            ),
            "number of parts",
        ),
    ],
)
def test_what_cannot_be_described_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize("chunks", [[], [(0, 8192), (4096, 4096)], [(4096, 8192)], [(-1, 10)]])
def test_chunks_must_be_disjoint_and_inside_the_tier(pool, tier, chunks):
    with pytest.raises(ValueError, match="disjoint"):
        open_copier(
            [pool.layout],
            MappedTier(tier.host.address, 8192, chunks, True),
            4,
            None,
            copy_path="torch",
        )


def test_a_buffer_beyond_the_last_layer_is_refused(pool, tier):
    with pytest.raises(ValueError, match="in layers below 3"):
        open_copier([pool.layout], tier.host, 3)
