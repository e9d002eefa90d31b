"""Data in and out: volumes, position tables and minibatches."""
