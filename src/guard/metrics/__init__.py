"""Reading a run's metrics from what its trainer writes anyway, and keeping one series of them."""
