"""Data-parallel training. `train.py` has `train_multi`, which leads to the rest."""
