"""What each rank of `transports.MpiRanks` runs: one `launch` for each request of the test."""

import os
import sys
from multiprocessing.connection import Client

import cloudpickle
from mpi4py import MPI

import gpujobs

test = Client(sys.argv[1])
test.send(MPI.COMM_WORLD.rank)
while request := test.recv():
    folder, arguments = request
    os.chdir(folder)
    try:
        outcome = gpujobs.launch(*cloudpickle.loads(arguments), cluster="mpi"), None
    except gpujobs.GpujobsError as error:
        outcome = error, error.__cause__
    test.send_bytes(cloudpickle.dumps(outcome))
