"""Data-parallel training.

train_multi                 checks the options, and puts the parts together
  Driver                    in the caller's process: reads the loader, follows the schedule, saves
    Crew                    carries orders to the ranks: local workers, MPI ranks, a parameter server
      Replica               on each device: gradients, their sum by a strategy, the update
        Learner             a model with its optimizer; all that is particular to a framework
"""
