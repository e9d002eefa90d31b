"""The network of the checks, one padded 3-D convolution, in each framework.

Each module has the context manager `convolution(filters)`. One that trains also has `sgd`, `filters_of`, and
`gradient`, which is that of the cross-entropy, computed in this process on the CPU.
"""
