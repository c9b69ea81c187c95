"""How much memory a network needs."""

import math

from .io.machine import require_memory
from .nn.network import Network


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
