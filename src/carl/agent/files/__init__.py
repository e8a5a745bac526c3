"""Reading, searching and editing files inside the project."""
