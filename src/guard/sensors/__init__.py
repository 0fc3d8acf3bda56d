"""Sensors: readings of the machine and of a run's processes, one module for each resource.

A value that cannot be read is None, never zero. Sensors decide nothing; policy/ does.

To add a sensor, write a module here, and a sampler in supervisor/samplers.py that sends its reading
as a message (supervisor/messages.py). `Loop` starts the sampler and puts its readings in
`Readings`. From there a policy can limit them, and supervisor/recorder.py publish them in `Status`.

To add a GPU vendor, implement `Driver` and `Card` of gpu/base.py in a
module beside gpu/nvidia.py, and list the driver in `DRIVERS` in gpu/__init__.py.
"""
