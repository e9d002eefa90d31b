"""Training through a parameter server.

    caller --batch, in a slot--> optimizer process --gradient, on a shelf--> server --report--> caller
                                         ^----------weights, on a shelf--------'

The server is one process that alone touches the model's weights. Each reader has a shelf of its own, which
the server fills between two updates and only when asked, so there is no lock and no half-updated read.
"""
