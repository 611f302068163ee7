"""Puts a finished sweep into words: what limits the loader, and what the user should know."""

from memsafe._base.text import count
from memsafe._tools.recommend.result import Bottleneck
from memsafe._tools.recommend.sweep import Sweep

_ADVICE: dict[Bottleneck, str] = {
    "storage": "waiting for reads. Copy the data to a local disk, or read fewer and larger files.",
    "transform": "computing samples. Do fixed steps once ahead of time, move augmentation to the GPU, or add CPUs.",
    "collation": "joining samples into batches. Return fewer and smaller tensors, such as uint8 images.",
    "transfer": "moving batches out of workers. Use SafeDataLoader, whose transfer is cheaper, or fewer tensors.",
}


def bottleneck(sweep: Sweep, best: int) -> tuple[Bottleneck, str]:
    search, costs = sweep.search, sweep.costs
    above = next((each for each in search.ladder if each > best), None)
    if above in sweep.shortages and not search.keeps_up(best):
        shortage = sweep.shortages[above]
        return "memory", f"num_workers={above} {shortage.problem}. Use a smaller batch_size, or {shortage.remedy}."
    seconds: dict[Bottleneck, float] = {
        "storage": costs.waiting_seconds,
        "transform": costs.transform_seconds,
        "collation": costs.collation_seconds,
    }
    # With no workers nothing is moved, but that cost is then the reason why they lost.
    runs = search.readings[best] if best else [run for each, runs in search.readings.items() if each for run in runs]
    if cpu_seconds := [run.cpu_seconds for run in runs if run.cpu_seconds is not None]:
        seconds["transfer"] = max(0.0, min(cpu_seconds) - costs.cpu_seconds)
    name = max(seconds, key=seconds.__getitem__)
    share = seconds[name] / (sum(seconds.values()) or 1)
    advice = f"{share:.0%} of the time {'with workers ' * (name == 'transfer')}goes on {_ADVICE[name]}"
    if search.keeps_up(best):
        return name, f"The loader keeps up with the step, so nothing needs to change. {advice.partition('. ')[0]}."
    return name, advice


def notes(sweep: Sweep, best: int) -> tuple[str, ...]:
    setup, costs, search = sweep.setup, sweep.costs, sweep.search
    found = []
    if setup.chooses_batch_size:
        found.append(
            f"batch_size={costs.batch_size} is a usual size whose batches fit easily. The model was not measured: "
            "pass the size that it needs."
        )
    if sweep.turned_batching_off:
        found.append(
            "The dataset's items look like batches, so batch_size=None, and a sample here is one of them. If they are "
            "not, pass a batch_size."
        )
    elif costs.prebatched == "yes" or (costs.prebatched == "maybe" and setup.chooses_batch_size):
        found.append("The dataset's items may be batches already. If so, pass batch_size=None.")
    if setup.iterable and costs.shards:
        found.append(
            "The dataset splits itself among workers, so another num_workers changes the order of its rows and which "
            "share a batch. A worker with no shard stays idle, or fails."
        )
    elif setup.iterable:
        found.append(
            "The dataset does not split itself by `get_worker_info().num_workers`, so each worker after the first "
            "would repeat its rows."
        )
    if search.step_seconds and search.sample_seconds(best) * costs.batch_size > search.step_seconds:
        batch_seconds = search.sample_seconds(best) * costs.batch_size
        found.append(
            f"No setting keeps up: a batch takes {batch_seconds:.3g} s and a step {search.step_seconds:.3g} s."
        )
    if costs.growth_bytes_per_sample:
        found.append(costs.growth_note)
    if best and costs.keeps_samples and setup.given.get("persistent_workers"):
        found.append(
            "Persistent workers go on growing after the first epoch. A cache is counted, but a leak has no end."
        )
    elif best and costs.keeps_samples and setup.train and not setup.iterable:
        found.append("persistent_workers is left off: with it, each worker would come to hold every sample.")
    if costs.is_async:
        found.append("The samples must be awaited, which torch's own loader cannot do. The figures are memsafe's.")
    if best and costs.by_value:
        found.append(
            "torch's own loader cannot send lambdas or a notebook's classes to spawned workers. Use SafeDataLoader, "
            "or move them into a module."
        )
    if not best and "worker_init_fn" in setup.given:
        found.append("With no workers, worker_init_fn is not called. If it must be, pass num_workers=1.")
    if best > search.cpus and "num_workers" not in setup.given:
        found.append(f"torch warns of more workers than {count(search.cpus, 'CPU')}. Here they measured faster.")
    if sweep.trial_batch_size < costs.batch_size:
        found.append(
            f"Whole batches are too slow for time_limit, so the trials used batches of {sweep.trial_batch_size}."
        )
    if sweep.cut_short:
        found.append("Time ran out with settings left to try. A longer time_limit may find a faster one.")
    return tuple(found)
