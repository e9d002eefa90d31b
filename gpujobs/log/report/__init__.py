"""One self-contained HTML page about a run.

events.jsonl -> sittings -> usage -> verdict, charts -> page
"""
