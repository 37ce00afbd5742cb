"""Describes the buffers of every supported SGLang KV pool in one common form.

Each kind of pool lists its tensors as `Region`s. `assemble` then makes one `Pool` from the regions
that use the same slots and are split over the ranks in the same way. Other code sees only those.

ucm must know every tensor of a pool, so it refuses a pool class that it does not know. To add one:

1. In `attention.py`, write a function that yields a `Region` for each of the pool's tensors, and
   enter it in `_READERS`.
2. Assign a tensor to `FIRST_LAYER` unless everything that reads it waits on SGLang's layer counter.
3. Add the pool to `FAMILIES` in `tests/integration/sglang/pools/families.py`.

A table that SGLang keeps by KV slot outside the pool must be restored as in `../captures.py`, or be
refused in `../refusals.py`.
"""
