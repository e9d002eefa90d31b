"""`gpujobs train`: from a folder of scans to a folder that holds a model. `train.py` has the steps:

options         the flags, checked
dataset         the files, paired and split: a Segmentation or a Classification, which makes the loaders
configure       the patch, network, normalisation and mirroring, from the data and the hardware
output_folder   stores those choices, so that a continued run makes the same
train_multi     trains; then the held-out data is scored
"""
