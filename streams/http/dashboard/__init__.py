"""The dashboard: its static files, and the endpoints that they poll."""
