"""What the supervisor does, one concern to a module."""
