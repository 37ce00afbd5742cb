"""Describes the buffers of every supported SGLang KV pool in one common form.

Each kind of pool lists its tensors as `Region`s. `assemble` then makes one `Pool` from the regions
that use the same slots and are split over the ranks in the same way. Other code sees only those.
"""
