"""Thin Ray actors, the pool that owns them, and the cluster that they run on."""
