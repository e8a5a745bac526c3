"""Writing a trained model in the forms that other programs load, and reading it back."""
