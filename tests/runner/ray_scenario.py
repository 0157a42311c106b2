"""Runs on a two-node Ray cluster, and their local equivalents, written to the directory in `sys.argv[1]`.

test_ray.py executes this script in a private network namespace and checks the results.
"""

import json
import os
import secrets
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

import bench
from bench.reporting import page

MODEL_SOURCE = """
import os, pathlib
from torch import nn
from shape import HIDDEN

def build(input_shape, outputs):
    pathlib.Path(os.environ["BENCH_CACHE_DIR"], "training").touch()
    return nn.Sequential(nn.Flatten(), nn.Linear(64, HIDDEN), nn.ReLU(), nn.Dropout(), nn.Linear(HIDDEN, outputs))
"""
CRASHING_MODEL_SOURCE = """
import os, torch
from torch import nn

def build(input_shape, outputs):
    torch._fused_adamw_ = lambda *_, **__: os.abort()
    return nn.Sequential(nn.Flatten(), nn.Linear(64, outputs))
"""
HEAD_ADDRESS = "127.0.0.1:6379"
RUN_OPTIONS = {"dataset": "digits", "measure": "accuracy", "threads": 1, "device": "cpu"}


def start_node(root, name, *options):
    """Start a Ray node with the cache directory `root / name` and without access to `root / "driver"`."""
    command = [Path(sys.executable).with_name("ray"), "start", "--block", "--disable-usage-stats", "--num-cpus=1"]
    command += ["--node-ip-address=127.0.0.1", "--object-store-memory=200000000", *options]
    mount_script = f'mount -t tmpfs none "{root / "driver"}" && exec "$@"'
    node = subprocess.Popen(
        ["unshare", "--mount", "sh", "-c", mount_script, "-", *command],
        env=os.environ | {"BENCH_CACHE_DIR": str(root / name), "PYTHONUNBUFFERED": "1"},
        stdout=subprocess.PIPE,
        text=True,
    )
    assert any("Ray runtime started" in line for line in node.stdout)
    return psutil.Process(node.pid)


def kill_node_during_trial(node, marker_path, killed_event):
    """Kill `node` once a trial has created `marker_path`, and then set `killed_event`."""
    while not marker_path.exists():
        time.sleep(0.01)
    for process in [*node.children(recursive=True), node]:
        process.kill()
    killed_event.set()


def run_sweep_with_node_failure(root, worker_node):
    model_path = root / "driver" / "net.py"
    model_path.write_text(MODEL_SOURCE)
    model_path.with_name("shape.py").write_text("HIDDEN = 32")
    killed_event = threading.Event()
    arguments = (worker_node, root / "worker" / "training", killed_event)
    threading.Thread(target=kill_node_during_trial, args=arguments, daemon=True).start()
    options = RUN_OPTIONS | {"seeds": range(6), "epochs": 20}
    bench.run(f"{model_path}:build", ray=HEAD_ADDRESS, out=root / "remote", **options)
    assert killed_event.is_set()
    bench.run(f"{model_path}:build", out=root / "local", **options)


def run_crashing_model(root):
    model_path = root / "driver" / "crashing.py"
    model_path.write_text(CRASHING_MODEL_SOURCE)
    bench.run(str(model_path), ray=HEAD_ADDRESS, out=root / "crashing", epochs=1, **RUN_OPTIONS)


def tune_from_checkpoint(root):
    """Run a search that requires sending the files of a package and a checkpoint to the node."""
    package = root / "driver" / "package"
    package.mkdir()
    (package / "net.py").write_text(MODEL_SOURCE.replace("from shape", "from .shape"))
    (package / "shape.py").write_text("HIDDEN = 32")
    options = RUN_OPTIONS | {"epochs": 1, "tune": 2, "weights": root / "local/checkpoints/net-seed0.safetensors"}
    bench.run(f"{package}/net.py", ray=HEAD_ADDRESS, out=root / "tuned-remote", **options)
    bench.run(f"{package}/net.py", out=root / "tuned-local", **options)


def run_with_invalid_token(root):
    command = [sys.executable, "-m", "bench", "run", "--dataset=digits", f"--ray={HEAD_ADDRESS}"]
    environment = os.environ | {"RAY_AUTH_TOKEN": "invalid token"}
    process = subprocess.run([*command, f"--out={root}/rejected"], env=environment, capture_output=True, text=True)
    (root / "invalid_token.json").write_text(json.dumps([process.returncode, process.stderr]))


def main(root):
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    page.render_page = lambda runs: ""
    (root / "driver").mkdir()
    os.environ |= {"BENCH_CACHE_DIR": str(root / "driver")}
    os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    os.environ |= {"RAY_health_check_period_ms": "500", "RAY_health_check_failure_threshold": "3"}
    # Ray's socket paths must be short, so they cannot be under `root`.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as ray_directory:
        start_node(root, "head", "--head", "--port=6379", "--include-dashboard=false", f"--temp-dir={ray_directory}")
        run_sweep_with_node_failure(root, start_node(root, "worker", f"--address={HEAD_ADDRESS}"))
        run_crashing_model(root)
        tune_from_checkpoint(root)
        run_with_invalid_token(root)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
