"""`mobula serve`. The command's own process holds the runs and the keys; a Ray Serve replica answers HTTP."""
