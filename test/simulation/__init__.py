"""Runs the coordinators of a whole job against each other, with no process, socket or clock."""
