"""Measure the time and memory to read a million rows: python benchmarks/long_tables.py [OTHER_CHECKOUT]

Each table is read three times into an empty cache, in fresh processes, interleaved with reads by OTHER_CHECKOUT.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

ROW_COUNT = 1_000_000
READ_SCRIPT = """
import resource, sys, time
import bench.data.tabular.writing  # Imported here to exclude the import from the measured time.
from bench.config.parsing import parse_options
from bench.data.loading import load_dataset
start = time.perf_counter()
load_dataset(parse_options(dataset=sys.argv[1], target="y"), print).info
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
"""
WRITE_SCRIPT = "import sys, long_tables; long_tables.write_tables(sys.argv[1])"


def write_tables(directory: str) -> None:
    rng = np.random.default_rng(1)

    def sample_categories(prefix: str, count: int) -> np.ndarray:
        return np.array([f"{prefix} {index}" for index in range(count)])[rng.integers(count, size=ROW_COUNT)]

    floats = pd.DataFrame(rng.normal(size=(ROW_COUNT, 12))).add_prefix("x")
    floats.assign(y=(floats.x0 > 0).astype(int)).to_csv(f"{directory}/floats.csv", index=False)

    mixed = floats.iloc[:, :10].round(4).assign(id=range(ROW_COUNT), y=rng.normal(size=ROW_COUNT).round(3))
    mixed = mixed.assign(**{f"n{high}": rng.integers(high, size=ROW_COUNT) for high in (10, 100, 1000)})
    mixed = mixed.assign(**{f"c{count}": sample_categories("level", count) for count in (3, 12, 40, 300)})
    birth_dates = pd.Timestamp("1950-01-01") + pd.to_timedelta(rng.integers(20_000, size=ROW_COUNT), "D")
    mixed.assign(born=birth_dates).to_csv(f"{directory}/mixed.csv", index=False)

    amounts = [f"{value:,.2f} €".translate(str.maketrans(".,", ",.")) for value in rng.lognormal(5, 1.5, ROW_COUNT)]
    sales = mixed[["y"]].assign(when=pd.date_range("2020-01-01", periods=ROW_COUNT, freq="min"), amount=amounts)
    sales = sales.assign(customer_id=rng.integers(50_000, size=ROW_COUNT), shop=sample_categories("Café", 30))
    sales = sales.assign(power=[f"{value} kW" for value in rng.integers(50, 300, ROW_COUNT)])
    sales.to_csv(f"{directory}/european.csv", index=False, sep=";", decimal=",", date_format="%d.%m.%Y %H:%M")


def measure_table_read(table_path: Path, checkout: Path) -> list[float]:
    with tempfile.TemporaryDirectory() as cache_directory:
        command = [sys.executable, "-c", READ_SCRIPT, str(table_path)]
        output = subprocess.check_output(command, cwd=checkout, env=os.environ | {"BENCH_CACHE_DIR": cache_directory})
    return list(map(float, output.split()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other_checkouts", type=Path, nargs="*", help="other checkouts of this project to compare with")
    options = parser.parse_args()
    script_directory = Path(__file__).absolute().parent
    checkouts = [script_directory.parent, *options.other_checkouts]
    with tempfile.TemporaryDirectory() as table_directory:
        # Write the tables in a subprocess, because a child process inherits the peak RSS of its parent.
        subprocess.run([sys.executable, "-c", WRITE_SCRIPT, table_directory], cwd=script_directory, check=True)
        for file in sorted(Path(table_directory).iterdir()):
            repetitions = [[measure_table_read(file, checkout) for checkout in checkouts] for _ in range(3)]
            for checkout, measurements in zip(checkouts, zip(*repetitions, strict=True), strict=True):
                seconds, megabytes = map(statistics.median, zip(*measurements, strict=True))
                print(
                    f"{file.name}, {file.stat().st_size / 1e6:.0f} MB, {checkout}: {seconds:.1f} s, {megabytes:,.0f} MB"
                )


if __name__ == "__main__":
    main()
