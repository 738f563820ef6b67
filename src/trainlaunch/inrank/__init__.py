"""The little that runs around and inside a rank."""
