"""bioimage.io packages of the formats 0.4 and 0.5, applied as bioimageio.core applies them, without it."""
