"""Benchmarks beside their peers. Run them with `make bench`, on an otherwise idle machine."""
