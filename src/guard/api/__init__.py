"""What a training script or a notebook may call. `guard` exports it."""
