"""`gpujobs run`: shell commands as jobs."""
