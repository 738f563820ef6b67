"""The record that each host leaves of a job. It imports none of the classes that we use inside."""
