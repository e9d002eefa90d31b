"""The pool that hands jobs to workers, behind `task_parallel` and `DevicePool`."""
