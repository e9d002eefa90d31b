"""The one way to start, watch and stop worker processes."""
