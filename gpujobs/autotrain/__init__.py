"""`gpujobs train`: from a folder of scans to a folder that holds a model. `train.py` has the steps."""
