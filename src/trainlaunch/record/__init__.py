"""The job record: the stored format that users keep, apart from the classes that we use inside."""
