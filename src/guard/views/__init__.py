"""Runs as text, terminal screens and HTML pages."""
