"""Imports done before they are needed: the fork server, the early launcher, and ready ranks."""
