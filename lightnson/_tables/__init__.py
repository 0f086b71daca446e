"""Users' tables and frames: reading them, and encoding their inputs."""
