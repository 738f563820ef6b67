"""Benchmarks of what trainlaunch says about a job's training, against seeded truth."""
