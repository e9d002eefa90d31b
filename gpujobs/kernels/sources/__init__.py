"""The kinds of thing that can name a model. Each is a `ModelSource`, listed in `resolve.KINDS`."""
