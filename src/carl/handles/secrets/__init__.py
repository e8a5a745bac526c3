"""Secret handles: values that CARL uses and nobody is shown."""
