"""The Python API. The command line and the servers are built on it."""
