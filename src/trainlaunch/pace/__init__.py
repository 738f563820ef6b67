"""From the ranks' steps and samples to a job's pace, its stragglers and its time. All pure."""
