"""What runs around and inside a rank. Only the standard library may be used here."""
