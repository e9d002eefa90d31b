"""The kinds of thing that can name a model, and how each is loaded."""
