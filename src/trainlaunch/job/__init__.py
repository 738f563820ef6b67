"""Config files and settings, read into a frozen Job."""
