"""Imports done before they are needed: the template, the early engine, and ready ranks."""
