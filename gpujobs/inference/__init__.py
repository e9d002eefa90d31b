"""A model over a volume.

api -> session -> volume_run: trial (on a worker) -> sizing -> Layout -> plan -> driver
                                                                                   |  jobs
in each worker, station:   blocks or patches -> shards -> joining -> the pending result
"""
