"""Collectives among ranks, over shared memory, NCCL and MPI.

    Communicator    what users call: broadcast, gather, allreduce, ...
      Group         the ranks of one group: they first check that they agree, then move the data
        Mailbox     small messages: pipes on one host, or MPI
        Transport   large arrays: shared memory, NCCL or MPI

`local_ranks` starts workers that have a communicator, and `mpi` gives one to the ranks of mpiexec.
"""
