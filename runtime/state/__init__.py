"""A run's state, as a fold over its journal. The supervisor, `resume` and every view share it."""
