"""Taking runs to other places, and bringing them back."""
