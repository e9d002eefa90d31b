"""One self-contained HTML page about a run, from its `events.jsonl` and `metrics.jsonl`."""
