"""A model over a volume.

api, command    check the options, open a `Domain` (a grid or points) and a `ModelPool`
volume_run      chooses or continues a layout, and runs the `stages` in order
planning        is the arithmetic behind both: layouts, numbered blocks, estimates
worker          is what the stages send to the workers
"""
