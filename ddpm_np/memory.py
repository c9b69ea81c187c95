"""How much memory a job needs, and refusing it beforehand if the machine has less."""

import math
import os
import sys
from pathlib import Path

from .errors import require
from .nn.network import Network

CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def host_memory() -> float:
    """The machine's memory in bytes, or less where a container or `ulimit -v` allows less."""
    if sys.platform == "win32":  # there an allocation that is too large fails at once
        return math.inf
    import resource

    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits.append(resource.getrlimit(resource.RLIMIT_AS)[0])
    for path in map(Path, CGROUP_LIMITS):
        if path.exists() and (text := path.read_text().strip()).isdigit():
            limits.append(int(text))
    return min(limit for limit in limits if limit > 0)


def require_memory(needed: float, what: str, cure: str, available: float | None = None) -> None:
    available = host_memory() if available is None else available
    require(
        needed <= available,
        f"{what} would need about {needed / 1e9:,.1f} GB of memory, and there is "
        f"{available / 1e9:,.1f} GB; {cure}",
    )


def network_memory(network: Network, batch: int, training: bool) -> int:
    """Peak bytes, roughly. The factors are in float32 values, and were fitted to measurements."""
    config, shards = network.config, network.ops.shards(batch, network.activations)
    scores = max(network.scores)
    if training:  # four vectors, Winograd's filters, and a gradient for each worker
        vectors, each = 4 + 4 + len(shards), 6 * network.activations + 2 * scores
    else:
        vectors, each = 1 + 4, network.activations + scores
    in_flight = len(shards) * shards[0][0].stop
    whole_batch = 12 * batch * math.prod(config.image_size) * config.channels
    return 4 * (vectors * network.layout.size + in_flight * each + whole_batch)


def require_room(network: Network, batch: int, training: bool) -> None:
    cure = "use a smaller --image-size or --width, or --attention on smaller maps only"
    what = f"{'training' if training else 'running'} this network on batches of {batch}"
    if network.ops.xp.__name__ == "numpy":
        require_memory(
            network_memory(network, batch, training), what, cure + ", or fewer --threads"
        )
    else:  # a GPU halves its shards until they fit
        card = network.ops.xp.cuda.runtime.memGetInfo()[1]
        require_memory(network_memory(network, 1, training), f"on the GPU, {what}", cure, card)
