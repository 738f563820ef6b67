"""What a job runs before its training. Each stage has a row in `planning.STAGES`."""
