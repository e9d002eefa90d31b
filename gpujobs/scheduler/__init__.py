"""Workers, and the pool that hands them jobs."""
