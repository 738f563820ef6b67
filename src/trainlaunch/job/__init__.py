"""Reads the config files and the settings into a frozen Job. `reading.py` is where that starts."""
