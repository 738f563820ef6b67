"""From the ranks' steps to progress, stragglers and findings, with no clock and no task."""
