"""Is this file whole, and where are its tensors. Nothing here unpickles or imports torch."""
