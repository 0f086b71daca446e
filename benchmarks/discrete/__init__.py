"""Factor graphs, their files and conditional random fields."""
