from cupy._memory import OutOfMemoryError as OutOfMemoryError
