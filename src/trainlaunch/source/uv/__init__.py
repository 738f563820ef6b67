"""Installs with uv when uv can heed pip's settings. Otherwise, or if uv fails, pip installs."""
