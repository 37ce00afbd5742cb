"""ucm as a vLLM KV connector.

vLLM builds `ucm_connector` in its scheduler and in each worker. The scheduler decides for all
ranks, and the workers only copy. They meet in the RAM tier, and `hosts` asks any other host's.

    scheduler process                                  each worker
    `scheduler`: fetch, look up, claim  ── Plan ──▶    `worker`: load and offload
    `saves`: hold full blocks           ◀─ Acks ───    `pools`: its tensors, as ucm sees them

A request is held while its pages are fetched into RAM. Then vLLM gives it blocks and parks it. The
load runs beside that step's forward pass, and the request goes on once every worker has reported.

Beside another connector, such as a prefill or decode server's, see `siblings`.

This module imports nothing, because vLLM loads `activation` even while ucm is off.
"""
