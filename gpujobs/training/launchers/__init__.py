"""Where the replicas run: in local workers, or on MPI ranks."""
