"""Installs with uv what pip would have installed. Imported only with installer=uv."""
