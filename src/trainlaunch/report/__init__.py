"""Reads the records that a job's hosts left, and shows them as text or as one page."""
