"""What people read of a run. Each view is computed from the journal."""
