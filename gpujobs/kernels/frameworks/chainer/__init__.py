"""Chainer. `import gpujobs` loads this file on the way to `repairs`, so it must import nothing."""
