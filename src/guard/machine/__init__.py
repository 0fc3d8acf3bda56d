"""What this machine can do: `guard profile` and `guard calibrate`."""
