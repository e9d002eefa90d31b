"""Collectives among ranks, over shared memory, NCCL and MPI.

    Communicator    what users call: broadcast, gather, allreduce, ...
      Team          the ranks of one group: they first check that they agree, then move the data
        Mailbox     small notices: pipes on one host, or MPI messages
        Carrier     large arrays: shared memory, NCCL or MPI

`ranks` starts local workers that have a communicator, and `mpi` gives one to the ranks of mpiexec.
"""
