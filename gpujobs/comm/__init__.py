"""Collectives: a `Communicator` calls its `Group`, which has a `Mailbox` and `Transport`s."""
