"""Where a run came from: git, environment, configs and inputs, with secrets redacted."""
