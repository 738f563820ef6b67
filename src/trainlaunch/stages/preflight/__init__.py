"""The preflight's two programs: `links` runs once a host, and then `__main__` on every rank."""
