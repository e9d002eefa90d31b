"""The parts of `make gpu-evidence`."""
