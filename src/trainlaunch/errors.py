"""The one exception for failures that a user can mend."""


class JobError(Exception):
    """Says what happened, where, and what to do. It is shown without a traceback."""
