"""Speed as a ratio against a peer or a hardware limit, measured in the same run.

A benchmark is a module with its method as the docstring, and a function `run(long)` that returns
rows.
"""
