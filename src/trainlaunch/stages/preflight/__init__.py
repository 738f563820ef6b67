"""The preflight. `links` runs once a host, and then `rank_main` on every rank."""
