"""Factor graphs over discrete variables: their methods of inference, and their files."""
