"""Collectives between workers."""
