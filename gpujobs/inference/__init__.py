"""A model over a volume. `api` and `command` both lead to `volume_run`, which lists the stages."""
