"""Small networks and their optimizer."""
