"""A request's life in the cache, for any engine. Start with `base`, which has the contract.

device ──offloads──▶ host RAM ──▶ SSD, remote ──fetch──▶ host RAM ──pins, loads──▶ device
"""
