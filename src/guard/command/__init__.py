"""What guard reads from the user's command line and script, and how it adds arguments to them."""
