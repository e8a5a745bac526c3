"""A search over hyperparameters, whose winner must then prove itself."""
