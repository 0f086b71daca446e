"""Training one member: its rows, its steps and when they end."""
