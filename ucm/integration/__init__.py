"""Adapters between serving engines and the store."""
