"""The one way to start, watch and stop worker processes.

caller: group.receive, group.stop ── Worker ── Channel ──> startup.run ──> the worker's main function
                                       └── forks it from a forkserver, which `preload` chooses
"""
