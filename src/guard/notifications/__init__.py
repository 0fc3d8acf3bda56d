"""The worker for --notify, which alone imports apprise.

`main` decides whether a message is due, `messages` words it, and `delivery` sends it. The worker is
started from supervisor/notify.py.
"""
