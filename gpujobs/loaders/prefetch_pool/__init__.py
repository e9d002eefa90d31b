"""The processes behind `prefetch`."""
