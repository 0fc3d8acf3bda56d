"""Records what a run was made from: code, environment, configs and inputs, with secrets redacted.

`startup` collects the few facts that cannot wait until the child is running. `capture` records
the rest afterwards, through `configs`, `code`, `environment` and `datasets`. `interpreter`,
`startup`, `redaction` and `secret_names` load before the child starts, so keep their imports few.
"""
