"""The rate and the peak memory of `flower-ppfl ingest`, at a tenth of the rows and at all.

OMP_NUM_THREADS=1 python -m benchmarks.ingest [--rows N] [--db URL] [--formats]
"""

import argparse
import math
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from datetime import datetime, timedelta
from pathlib import Path

NOISE = """
labels = { classes = ["normal", "worn"], public = true }
device_noise = { epsilon = 8, block = 20 }
[devices.rig]
signals = ["a", "b", "c", "d", "e", "f", "g", "h"]
"""
BLOCKS = "\n".join(f"bounds.{signal} = [-1, 1]" for signal in "abcdefgh")
WINDOWS = """sample_rate = 10
steps = [{ step = "window", size = 1024 }, { step = "features", names = ["log_rms"] }]
bounds = { log_rms = [-2, 0] }"""
CONFIGS = {"noised means of 20": NOISE + BLOCKS, "windows, noised": NOISE + WINDOWS}


def write_log(path: Path, rows: int) -> None:
    """Write ten rows a second, each with a time, eight signals and a label."""
    with path.open("w") as file:
        file.write("time,a,b,c,d,e,f,g,h,label\n")
        for row in range(rows):
            time = datetime(2025, 3, 1) + timedelta(milliseconds=100 * row)
            values = ",".join(f"{math.sin(row * step):.6f}" for step in range(1, 9))
            file.write(f"{time.isoformat(' ', 'milliseconds')},{values},normal\n")


def other_forms(log: Path) -> dict[str, list[object]]:
    """Save the log in the other formats, and return what `ingest` needs for each."""
    import pandas

    frame = pandas.read_csv(log, parse_dates=["time"])
    frame.to_parquet(log.with_suffix(".parquet"))
    frame.to_csv(
        log.with_suffix(".gz"), index=False, compression={"method": "gzip", "compresslevel": 1}
    )
    frame.to_json(log.with_suffix(".jsonl"), orient="records", lines=True, date_format="iso")
    tags = frame[: len(frame) // 8].melt(["time", "label"], var_name="tag")
    tags.to_csv(log.with_name("tags.csv"), index=False)
    frame.assign(machine=frame.index % 10).to_csv(log.with_name("machines.csv"), index=False)
    return {
        "gzip": [log.with_suffix(".gz")],
        "Parquet": [log.with_suffix(".parquet")],
        "JSON Lines": [log.with_suffix(".jsonl")],
        "--duplicates last": [log, "--duplicates", "last"],
        "--tag-column": [log.with_name("tags.csv"), "--tag-column", "tag"],
        "--machine-column": [log.with_name("machines.csv"), "--machine-column", "machine"],
    }


def measure(case: str, rows: int, home: Path, *arguments: object) -> None:
    """Run a command in a process of its own, and print its CPU time and its peak memory."""
    command = [sys.executable, "-m", "flower_ppfl", *map(str, arguments)]
    environment = {**os.environ, "FLOWER_PPFL_HOME": str(home), "FLOWER_PPFL_CHAIN": ""}
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        said = process.stdout and process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{case} failed: {said}")
    seconds = usage.ru_utime + usage.ru_stime
    megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    print(
        f"{case:<28}{rows:>10,} rows {seconds:6.1f} CPU s {rows / seconds:>9,.0f} rows/s "
        f"{megabytes:5.0f} MiB",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=300_000)
    parser.add_argument(
        "--db", help="an empty database, on which to run only the cases without noise"
    )
    parser.add_argument("--formats", action="store_true", help="the other formats; needs pandas")
    args = parser.parse_args()
    for rows in (args.rows // 10, args.rows):
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            write_log(log := folder / "log.csv", rows)
            if args.formats:
                # A child's peak memory starts from its parent's, so pandas gets a process too.
                with ProcessPoolExecutor(1) as pool:
                    forms = pool.submit(other_forms, log).result()
                for case, arguments in forms.items():
                    measure(case, rows, folder / case, "ingest", *arguments)
                continue
            plain = ["--device", f"rig-{rows}", *(["--db", args.db] if args.db else [])]
            for case in ("as they are", "the same file again"):
                measure(case, rows, folder, "ingest", log, *plain)
            for case, text in () if args.db else CONFIGS.items():
                (config := folder / "factory.toml").write_text(text)
                measure(case, rows, folder / case, "ingest", log, "--config", config)


if __name__ == "__main__":
    main()
