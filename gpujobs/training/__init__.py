"""Data-parallel training.

train_multi           checks the options, and chooses a launcher
  TrainingCall        opens the run directory, and resumes from its checkpoint
    TrainingLoop      in the caller's process: reads the loader, follows the schedule, saves
      Launcher        carries messages to the ranks: local workers, MPI ranks, a parameter server
        Strategy      on each rank: how the ranks' gradients or weights are combined
          Replica     one copy of the model: gradients, and the update
            Learner   a model with its optimizer; all that is particular to a framework
"""
