"""One self-contained HTML page about a run.

events.jsonl --> read_events --> time_shares --> bottleneck, timeline --+--> page
metrics.jsonl --> curves -----------------------------------------------+

`charts` draws the axes and lines, and `markup` escapes all text.
"""
