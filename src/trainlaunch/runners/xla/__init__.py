"""The xla runner: its plan, and what fits torch_xla to the job inside a rank."""
