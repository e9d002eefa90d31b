"""A function or a model over the rows of a data set: `map_batches` and `gpujobs map`.

Rows are cut into stretches, and each stretch into batches, without looking at the devices. A job is any
number of consecutive stretches, so its size can follow the clock without changing a byte of the result.
"""
