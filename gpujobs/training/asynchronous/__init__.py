"""Training through a parameter server.

The server is one process that alone touches the model's weights. Each reader has a shared buffer of its own,
which the server fills between two updates and only when asked, so there is no lock and no half-updated read.
"""
