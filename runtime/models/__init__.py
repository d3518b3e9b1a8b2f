"""Model providers: one history, several wire formats."""
