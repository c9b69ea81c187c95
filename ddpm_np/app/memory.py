"""How much memory a network needs, and refusing it beforehand if the machine has less."""

import math

import numpy as np

from ..backends.backend import Backend, load_of
from ..io.machine import require_memory
from ..nn.unet import UNet

WORKER_BYTES = 60e6  # a Python and a NumPy, or the address space of a thread and its BLAS


def network_memory(backend: Backend, unet: UNet, batch: int, training: bool) -> float:
    """Peak bytes, roughly. The factors are in float32 values, and were fitted to measurements."""
    (values, scores), workers = load_of(unet), backend.workers(unet, batch)
    if training:  # four vectors, Winograd's filters, and a gradient for each worker
        vectors, each = 4 + 4 + workers, 6 * values + 2 * scores
        workers = backend.workers(unet, max(batch, 64))  # the pictures may take more
    else:
        vectors, each = 1 + 4, values + scores
    shares = backend.shares(unet, batch, training) if batch > 1 else [[range(1)]]
    in_flight = sum(len(share[0]) for share in shares)
    whole_batch = 12 * batch * math.prod(unet.config.image_size) * unet.config.channels
    floats = vectors * unet.layout.size + in_flight * each + whole_batch
    return 4 * floats + (workers - 1) * WORKER_BYTES


def require_room(backend: Backend, unet: UNet, batch: int, training: bool) -> None:
    cure = "use a smaller --image-size or --width, or --attention on smaller maps only"
    what = f"{'training' if training else 'running'} this network on batches of {batch}"
    if backend.xp is np:
        needed = network_memory(backend, unet, batch, training)
        require_memory(needed, what, cure + ", or fewer --threads")
    else:  # a GPU halves its shards until they fit
        card = backend.xp.cuda.runtime.memGetInfo()[1]
        needed = network_memory(backend, unet, 1, training)
        require_memory(needed, f"on the GPU, {what}", cure, card)
