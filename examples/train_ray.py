"""Ray Train with two workers, on a cluster of its own on the loopback address, with no dashboard and no statistics.

    python examples/train_ray.py

On a real cluster, keep `train` and the `TorchTrainer`, and leave out `private_cluster`.
"""

import contextlib
import os
import site
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

import memsafe


def train() -> None:
    import ray.train.torch

    memsafe.install()  # In each worker: `prepare_data_loader` builds a stock loader from the one that it is given.
    positions = torch.linspace(0, 1, 1024)[:, None]
    dataset = list(zip(positions, 3 * positions + 0.1 * torch.randn(1024, 1), strict=True))
    loader = memsafe.DataLoader(dataset, 16, shuffle=True, num_workers=2, memory_budget="1GiB")
    loader = ray.train.torch.prepare_data_loader(loader)
    model = ray.train.torch.prepare_model(torch.nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        for inputs, heights in loader:
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(inputs), heights).backward()
            optimizer.step()
    ranks, batches = memsafe.snapshot().local_ranks, loader.stats().batches
    print(f"slope {model.module.weight.item():.1f}, from {batches} batches on each of this node's {ranks} ranks")


@contextlib.contextmanager
def private_cluster(cpus: int = 2, store_bytes: int = 100 << 20) -> Iterator[str]:
    """Gives a folder for results. Ray reads these variables when it is imported."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")  # The second: loopback.
        # Even with statistics off, Ray asks the clouds' metadata servers where it runs, unless it finds this file.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(PYTHONUSERBASE=site.getuserbase(), HOME=folder, USERPROFILE=folder)
        import ray

        ray.init("local", num_cpus=cpus, include_dashboard=False, object_store_memory=store_bytes, _temp_dir=folder)
        try:
            yield folder
        finally:
            ray.shutdown()


def fit(train_in_worker: Callable[[], None], folder: str) -> None:
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    scaling, run = ScalingConfig(num_workers=2), RunConfig(storage_path=folder)
    TorchTrainer(train_in_worker, scaling_config=scaling, run_config=run).fit()


def main() -> None:
    with private_cluster() as folder:
        fit(train, folder)


if __name__ == "__main__":
    main()
