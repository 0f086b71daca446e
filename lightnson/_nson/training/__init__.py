"""Training one member: its rows, its start, its steps and when they end."""
