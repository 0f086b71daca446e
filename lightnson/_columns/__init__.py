"""The one place where the columns that users have become the model's arrays, and back."""
