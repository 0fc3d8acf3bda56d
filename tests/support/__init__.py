"""What tests share: waiting for conditions, and a project to run the real command in."""
