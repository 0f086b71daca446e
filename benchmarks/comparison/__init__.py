"""Fifteen tasks with many outputs, beside flows and boosted trees."""
