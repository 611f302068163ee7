"""`recommend` itself: arguments in, result out."""

from typing import Any, Literal

from torch.utils.data import Dataset

from memsafe._system.resident import own_held_bytes
from memsafe._tools.recommend import diagnosis
from memsafe._tools.recommend.progress import Progress
from memsafe._tools.recommend.result import Recommendation, Trial
from memsafe._tools.recommend.sweep import Sweep
from memsafe._tools.shared.dataset_child import dataset_child
from memsafe._tools.shared.loader_memory import Allowance
from memsafe._tools.shared.loader_setup import LoaderSetup, positive_seconds

_TOOL = "recommend()"


def recommend(
    dataset: Dataset[Any],
    batch_size: int | Literal["auto"] | None = "auto",
    *,
    time_limit: float = 10.0,
    train: bool = True,
    step_seconds: float | None = None,
    memory_budget: int | str | None = None,
    progress: bool = True,
    **loader_arguments: Any,
) -> Recommendation:
    """Measure a dataset with torch's own loader, and return the fastest settings that fit in memory.

    The measuring is done in a child process, so the dataset, the sampler and the random state are left as they are.

    Args:
        batch_size: As for the loader, where `None` turns batching off. By default a usual size that fits is chosen.
        time_limit: The most seconds to spend. It returns sooner once the answer is clear.
        train: False for evaluation, which neither shuffles nor keeps its workers between epochs.
        step_seconds: How long the loop spends on each batch. The fewest workers that keep up are then chosen.
        memory_budget: The most that the loader may add, in any form that `SafeDataLoader` takes.
        progress: Whether to say on stderr what is being measured.
        **loader_arguments: The loader's other arguments, such as `collate_fn`. They are used and kept as given.

    Raises:
        ValueError: The dataset is empty, or the arguments contradict each other.
        TimeoutError: A sample outlasted the time limit.
        MemoryLimitError: Not even one batch at a time fits.
    """
    time_limit = positive_seconds(time_limit, "time_limit")
    if step_seconds is not None:
        step_seconds = positive_seconds(step_seconds, "step_seconds")
    loader_arguments.pop("exact", None)  # SafeDataLoader's own, and of no effect on what is measured.
    setup = LoaderSetup.checked(_TOOL, dataset, batch_size, train, loader_arguments)
    allowance = Allowance.read(memory_budget)
    caller_bytes = own_held_bytes()
    status = Progress(time_limit, progress)
    try:
        with dataset_child(_TOOL, setup, time_limit, allowance.most_bytes) as child:
            status.show("reading samples")
            sweep = Sweep(setup, child, allowance, time_limit, step_seconds)
            sweep.run(status)
    finally:
        status.clear()
    return _conclude(sweep, caller_bytes)


def _conclude(sweep: Sweep, caller_bytes: int) -> Recommendation:
    search, costs = sweep.search, sweep.costs
    best = search.best()
    need = sweep.need(best)
    bottleneck, advice = diagnosis.bottleneck(sweep, best)
    trials = (
        Trial(
            num_workers=each,
            prefetch_factor=sweep.prefetch_factors[each] if each else None,
            samples_per_second=search.samples_per_second(each) if each in search.readings else None,
            peak_bytes=caller_bytes + sweep.need(each).total_bytes,
            problem=search.problems.get(each),
        )
        for each in sorted({*search.readings, *search.problems})
    )
    return Recommendation(
        kwargs=sweep.setup.kwargs(costs.batch_size, best, sweep.prefetch_factors[best], sweep.model.pin_memory),
        samples_per_second=search.samples_per_second(best),
        sample_bytes=costs.sample_bytes,
        batch_bytes=sweep.model.batch_bytes(sweep.observed(best)),
        worker_bytes=need.worker_bytes,
        loader_bytes=need.total_bytes,
        peak_bytes=caller_bytes + need.total_bytes,
        headroom_bytes=sweep.allowance.machine.headroom_bytes,
        bottleneck=bottleneck,
        advice=advice,
        notes=diagnosis.notes(sweep, best),
        trials=tuple(trials),
        concurrent=sweep.concurrent,
    )
