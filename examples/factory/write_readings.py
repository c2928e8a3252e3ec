"""Write simulated pump logs, named and laid out as SKAB's are, into the folder that is named."""

import csv
import sys
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np

# Each signal's usual value, its value while a valve is closing, and its scatter.
SIGNALS = {
    "Accelerometer1RMS": (0.03, 0.033, 0.001),
    "Accelerometer2RMS": (0.04, 0.04, 0.001),
    "Current": (1.0, 0.9, 0.2),
    "Pressure": (0.0, 0.2, 0.3),
    "Temperature": (70, 70, 1),
    "Thermocouple": (25, 25, 0.1),
    "Voltage": (230, 230, 10),
    "Volume Flow RateRMS": (32, 26, 1),
}
FILES = [f"valve1/{n}.csv" for n in range(16)] + [f"valve2/{n}.csv" for n in range(4)]
ANOMALY = [0] * 420 + [1] * 100 + [0] * 70
generator = np.random.default_rng(0)


def write(path: Path, start: datetime) -> None:
    *levels, scatter = zip(*SIGNALS.values(), strict=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        writer = csv.writer(file, delimiter=";")
        writer.writerow(["datetime", *SIGNALS, "anomaly"])
        for second, anomaly in enumerate(ANOMALY):
            readings = generator.normal(levels[anomaly], scatter).round(5)
            writer.writerow([start + timedelta(seconds=second), *readings, anomaly])


if __name__ == "__main__":
    for number, name in enumerate(FILES):
        write(Path(sys.argv[1], name), datetime(2025, 3, 4, 8) + timedelta(minutes=10 * number))
