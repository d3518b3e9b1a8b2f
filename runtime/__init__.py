"""Everything that runs agents, without Ray."""
