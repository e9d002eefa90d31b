"""`gpujobs train`: from a folder of scans to a folder that holds a model.

Request                 the options, checked
  Task                  the data, paired and split: a Segmentation or a Classification
    choices             patch, network, normalisation and mirroring, from the data
      folder            keeps those choices, so that a continued run makes the same
        train_multi     trains; then the held-out data is scored
"""
