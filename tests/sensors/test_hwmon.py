import pytest

from guard.policy.readings import Heat
from guard.sensors.hwmon import Thermometers

from support.sysfs import write_tree

DISK = ("nvme", {"Composite": 99_000})


@pytest.mark.parametrize(
    ("chips", "expected"),
    [
        ([DISK], Heat()),
        ([DISK, ("coretemp", {"Package id 0": 61_000, "Core 0": 59_000})], Heat(61)),
        (
            [("coretemp", {"Package id 0": 61_000}), ("coretemp", {"Package id 1": 70_000})],
            Heat(70),
        ),
        ([("k10temp", {"Tctl": 87_250, "Tdie": 60_300})], Heat(60.3)),
        ([("cpu_thermal", {"": 55_000}), ("acpitz", {"": 48_000})], Heat(55, 48)),
        ([("nct6798", {"SYSTIN": 35_000, "AUXTIN0": 112_000})], Heat(None, 35)),
        ([("nct6779", {"SYSTIN": 113_000}), ("acpitz", {"": 102_000})], Heat(None, 102)),
        ([("bigcore0_thermal", {"": 66_000}), ("gpu_thermal", {"": 80_000})], Heat(66)),
        ([("acpitz", {"": -263_200}), ("pch_cannonlake", {"": 127_000})], Heat()),
        ([("coretemp", {"Package id 0": ""})], Heat()),
    ],
)
def test_only_the_cpus_and_the_boards_real_sensors_count(tmp_path, chips, expected):
    for number, (name, sensors) in enumerate(chips):
        files = {"name": name}
        for sensor, (label, millidegrees) in enumerate(sensors.items(), 1):
            files[f"temp{sensor}_input"] = millidegrees
            files |= {f"temp{sensor}_label": label} if label else {}
        write_tree(tmp_path / f"sys/class/hwmon/hwmon{number}", files)
    assert Thermometers(tmp_path).read() == expected


def test_a_sensor_does_not_count_while_it_reports_a_fault(tmp_path):
    chip = tmp_path / "sys/class/hwmon/hwmon0"
    write_tree(chip, {"name": "acpitz", "temp1_input": 90_000, "temp1_fault": 0})
    thermometers = Thermometers(tmp_path)
    assert thermometers.read() == Heat(None, 90)
    write_tree(chip, {"temp1_fault": 1})
    assert thermometers.read() == Heat()
