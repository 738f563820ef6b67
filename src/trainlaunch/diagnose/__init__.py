"""Pure functions from evidence to a verdict and its wording."""
