"""For the report's page: generated records of jobs that trained, and a browser to open it in."""
