"""Keeps what compilers have built for the next job."""
