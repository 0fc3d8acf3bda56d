# What the guest runs. The files' names keep an ordinary pytest run from collecting them.
PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 exec "$VM_VENV/bin/python" -m pytest -p pytest_timeout \
    -p no:cacheprovider --noconftest --timeout 400 --verbose tests/vm/guest_*.py
