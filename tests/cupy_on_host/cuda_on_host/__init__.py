"""The simulated GPU, which the stand-ins for CuPy and for `torch.cuda` share."""
