"""A user's queue of commands on one machine: `gpujobs submit`, `queue`, `logs`, `cancel` and `wait`.

    commands ── rows ──> store <── reads ── scheduler ── reserves cards, forks ──> supervisor ──> job
                           ^                                                           │           │
                           └──────────── "ended", from the supervisor; "running", from the job ────┘

The scheduler keeps nothing that the store lacks, so it can be killed at any moment. A job's own process marks
it as running just before it becomes the command, which only one can do.
"""
