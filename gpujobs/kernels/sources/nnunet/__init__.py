"""nnU-Net v2 result folders, applied as `nnUNetPredictor` applies them, without the package nnunetv2."""
