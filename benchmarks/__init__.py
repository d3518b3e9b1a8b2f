"""Times mobula, alone and beside its peers: `python -m benchmarks --help`."""
