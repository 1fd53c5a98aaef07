"""Input and checkpoints: rows a second, memory against file size, and the time to save and load.

python benchmarks/input.py --torch TORCH_ENV/bin/python --tensorflow TF_ENV/bin/python
"""

import argparse
import collections
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from turns import median_time, report, show, take_turns, torchrun

ROWS, WIDTH, BATCH = 1 << 15, 64, 256
PARTS = ["batches", "streams", "memory", "checkpoints"]


def examples():
    return np.random.default_rng(0).random((ROWS, WIDTH), np.float32), np.arange(ROWS)


def time_epochs(column, batches, count_rows, reports=True):
    assert sum(map(count_rows, batches)) == ROWS
    seconds = median_time(lambda: sum(1 for _ in batches), count=3)
    if reports:
        report(column, {"shuffled batches": seconds / ROWS})


def gradmesh_batches():
    import gradmesh as gm

    dataset = gm.data.Dataset.from_arrays(examples()).shuffle(0).batch(BATCH)
    batches = gm.data.distribute(dataset, gm.Layout(["d"], gm.Mesh({"d": 2})))
    column = "gradmesh, 2 threads" if gm.process_count() == 1 else "gradmesh, 2 processes"
    time_epochs(column, batches, lambda batch: len(batch[0]), gm.process_index() == 0)


def torch_batches():
    import torch
    from torch.utils import data

    rank, dataset = int(os.environ["RANK"]), data.TensorDataset(*map(torch.tensor, examples()))
    sampler = data.DistributedSampler(dataset, num_replicas=2, rank=rank, shuffle=True)
    loader = data.DataLoader(dataset, BATCH // 2, sampler=sampler)
    time_epochs("PyTorch, 2 processes", loader, lambda batch: 2 * len(batch[0]), rank == 0)


def tensorflow_batches():
    import tensorflow as tf

    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    dataset = tf.data.Dataset.from_tensor_slices(examples()).shuffle(ROWS).batch(BATCH).prefetch(2)
    batches = strategy.experimental_distribute_dataset(dataset)
    time_epochs("TensorFlow, 2 devices", batches, lambda batch: sum(map(len, batch[0].values)))


def write_tables(table, stem):
    from pyarrow import csv, parquet

    parquet.write_table(table, f"{stem}.parquet", row_group_size=50_000)
    csv.write_csv(table, f"{stem}.csv")
    with open(f"{stem}.jsonl", "w") as file:
        for batch in table.to_batches(50_000):
            file.writelines(json.dumps(row) + "\n" for row in batch.to_pylist())
    return [f"{stem}.{kind}" for kind in ("parquet", "csv", "jsonl")]


def write_files(folder, copies):
    """One file of each kind, with 16 MB of numbers for each copy."""
    import pyarrow as pa

    values = np.random.default_rng(0).integers(1 << 20, size=(125_000 * copies, 16))
    table = pa.table({f"c{number}": column for number, column in enumerate(values.T)})
    stem = folder / str(copies)
    np.save(f"{stem}.npy", values)
    np.savez(f"{stem}.npz", x=values)
    return [f"{stem}.npy", f"{stem}.npz", *write_tables(table, stem)]


def write_streams(folder, rows=300_000):
    """A table of twelve columns of numbers, and one of labelled sentences."""
    import pyarrow as pa

    rng = np.random.default_rng(0)
    numbers = {f"n{k}": rng.integers(1 << 20, size=rows) for k in range(6)}
    numbers |= {f"x{k}": rng.normal(size=rows).round(5) for k in range(6)}
    words = np.array([f"w{k}" + "," * (k % 9 == 0) for k in range(5000)], object)
    sentences = list(map(" ".join, rng.choice(words, (rows, 20))))
    text = {"id": np.arange(rows), "label": rng.integers(5, size=rows), "text": sentences}
    tables = {"numbers": numbers, "text": text}
    return [x for name in tables for x in write_tables(pa.table(tables[name]), folder / name)]


def streams(*paths):
    """pyarrow's streaming readers leave the rows in Arrow's form, and make no first pass."""
    import pyarrow.csv
    import pyarrow.json
    import pyarrow.parquet

    from gradmesh.data import Dataset

    readers = {
        ".csv": pyarrow.csv.open_csv,
        ".jsonl": pyarrow.json.open_json,
        ".parquet": lambda path: pyarrow.parquet.ParquetFile(path).iter_batches(),
    }

    def time_file(path):
        opened = Dataset.from_files(path)
        contenders = {
            "pyarrow": lambda: readers[Path(path).suffix](path),
            "gradmesh": lambda: opened.batch(4096),
            "gradmesh, with opening": lambda: Dataset.from_files(path).batch(4096),
        }
        for column, batches in [*contenders.items()] * 2:
            start = time.perf_counter()
            collections.deque(batches(), 0)
            report(column, {Path(path).name: (time.perf_counter() - start) / opened.cardinality})

    for path in paths:
        time_file(path)


def gradmesh_memory(path, order):
    import gradmesh as gm

    dataset = gm.data.Dataset.from_files(path)
    dataset = dataset.shuffle(0) if order == "shuffled" else dataset
    batches = gm.data.distribute(dataset.batch(4096), gm.Layout(["d"], gm.Mesh({"d": 2})))
    rows = sum(len(gm.tree.leaves(batch)[0]) for batch in batches)
    status = Path("/proc/self/status").read_text()
    peak = 1024 * int(status.split("VmHWM:")[1].split()[0])
    report(f"{rows:,} rows", {f"{Path(path).suffix}, {order}": peak})


def checkpoints(library, folder):
    """Both write 1 GB, sync it, and read it back from the page cache into memory of their own."""
    weights = {f"w{n}": np.full((1000, 15_625), n, np.float32) for n in range(16)}
    if library == "gradmesh":
        import gradmesh as gm

        rows = gm.Layout(["d"], gm.Mesh({"d": 2}))
        weights = {name: gm.relayout(w, rows) for name, w in weights.items()}
        save, load = lambda path: gm.save(path, weights), gm.load
    else:
        from safetensors.numpy import load_file as load, save_file

        def save(path):
            save_file(weights, path)
            with open(path, "rb") as file:
                os.fsync(file.fileno())

    with tempfile.TemporaryDirectory(dir=folder) as own:
        start = time.perf_counter()
        save(f"{own}/weights")
        middle = time.perf_counter()
        loaded = load(f"{own}/weights")
        report(library, {"save 1 GB": middle - start, "load 1 GB": time.perf_counter() - middle})
    assert all(float(loaded[f"w{n}"][-1, -1]) == n for n in range(16))


def show_rates(best):
    rates = {name: {row: 1 / x for row, x in times.items()} for name, times in best.items()}
    show("Rows a second", rates)


def compare(options, folder):
    def own(*words, start=(sys.executable,)):
        return [*start, __file__, "--as", *words]

    if "batches" in options.parts:
        job = [sys.executable, "-m", "gradmesh", "run", "-n", "2"]
        commands = [
            own("gradmesh_batches"),
            own("gradmesh_batches", start=job),
            own("torch_batches", start=torchrun(options.torch)),
            own("tensorflow_batches", start=[options.tensorflow]),
        ]
        show_rates(take_turns([command for command in commands if command[0]], options.rounds))
    if "streams" in options.parts:
        show_rates(take_turns([own("streams", *write_streams(folder))], options.rounds))
    if "memory" in options.parts:
        paths = [path for copies in options.copies for path in write_files(folder, copies)]
        orders = ["in order", "shuffled"]
        commands = [own("gradmesh_memory", path, order) for path in paths for order in orders]
        show("Peak MB", take_turns(commands, 1), 1e-6)
    if "checkpoints" in options.parts:
        commands = [own("checkpoints", library, folder) for library in ("gradmesh", "safetensors")]
        show("Seconds", take_turns(commands, options.rounds))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch", help="a Python with PyTorch")
    parser.add_argument("--tensorflow", help="a Python with TensorFlow")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--copies", nargs="+", type=int, default=[2, 20], help="file sizes / 16 MB")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--as", dest="contender", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.contender:
        name, *arguments = options.contender
        globals()[name](*arguments)
        return
    with tempfile.TemporaryDirectory() as folder:
        compare(options, Path(folder))


if __name__ == "__main__":
    main()
