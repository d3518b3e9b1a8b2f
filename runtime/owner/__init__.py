"""The part of a run that stays in the user's process: it holds the run, keeps a supervisor alive, and serves it."""
