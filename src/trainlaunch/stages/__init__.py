"""What a job runs before its training. A new stage is one folder, and one row in `table.py`."""
