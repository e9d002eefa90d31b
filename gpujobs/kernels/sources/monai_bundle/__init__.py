"""MONAI bundles. Their config is read as data, and its transforms become our own steps.

config, expressions --> entries --> workflow --+--> preprocessing --> grid, intensities
                                               +--> postprocessing
                                               +--> network, which only workers build
"""
