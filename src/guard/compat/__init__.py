"""Entry points under the module names that release 0.1 used. Nothing in guard imports them.

A daemon or a run that is live during an upgrade goes on starting workers with `python -m NAME`.
Each file here starts today's worker for one such name. `guard`, `guard.supervisor` and
`guard.remotes` add these folders to their `__path__`, so `compat/service/runner.py` answers to
`guard.service.runner`.

Such a process also imports some modules only when it first needs them. So api/script.py,
api/stopping.py, provenance/secret_spans.py and supervisor/orphaned.py must keep their names.
"""
