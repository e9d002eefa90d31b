"""How a volume is cut up, and in which order its parts run. No process or file is used here."""
