"""The user's files: labels on disk, the sandbox, snapshots and checkouts."""
