"""The steps of a volume's run. `volume_run.STAGES` has their order."""
