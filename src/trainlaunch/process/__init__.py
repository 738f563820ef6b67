"""Child processes: keepers, signals, output, and waiting for what they leave behind."""
