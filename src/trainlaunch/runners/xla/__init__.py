"""The xla runner: its plan, and the code that adapts torch_xla inside each rank."""
