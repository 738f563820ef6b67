"""The user's code: fetch it, unpack it, install it and find its entry point."""
