"""Time every command and Python call. Needs the `hub` extra.

    python benchmarks/commands.py [start-up] [data] [models] [extensions] [output]

It makes its own models and files in a temporary folder. Weights do not change the timings.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from io import BytesIO, StringIO
from pathlib import Path
from statistics import median

ROOT = Path(__file__).parent.parent.resolve()
sys.path.insert(0, str(ROOT))

import numpy as np
from PIL import Image

import ddpm_np
from ddpm_np.app.pace import trainer
from ddpm_np.app.start import new_run
from ddpm_np.io import progress
from ddpm_np.io.checkpoint import VECTORS, load_checkpoint, save_checkpoint
from ddpm_np.nn.unet import UNet

Call = Callable[[], object]


def seconds(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def report(what: str, call: Call, repeats: int = 1) -> None:
    print(f"| {what} | {median(seconds(call) for _ in range(repeats)):.3g} s |", flush=True)


def compare(calls: dict[str, Call], rounds: int = 15) -> None:
    """Each call's time as a multiple of the first's. They take turns."""
    times = np.array([[seconds(call) for call in calls.values()] for _ in range(rounds)])
    for name, ratio in list(zip(calls, np.median(times / times[:, :1], 0), strict=True))[1:]:
        print(f"| {name}, against {next(iter(calls))} | {ratio:.2f}x |", flush=True)


def command(script: str, *flags: str) -> Call:
    line = [sys.executable, ROOT / script, *flags]
    return partial(subprocess.run, line, check=True, capture_output=True)


def run(name: str, **options: object) -> str:
    if not Path(name).exists():
        ddpm_np.train(out=name, max_steps=1, batch_size=2, device="cpu", **options)
    return name


def paper_folder() -> str:
    if not Path("exported").exists():
        ddpm_np.export(run("paper", preset="cifar10"), out="exported")
    return "exported"


def start_up() -> None:
    report("`train.py --help`", command("train.py", "--help"), 7)
    flags = "--model", paper_folder(), "--steps", "1", "--num-samples", "1"
    report("`sample.py`: the paper's network loaded, and one step", command("sample.py", *flags), 3)


def picture(kind: str, size: tuple[int, int]) -> bytes:
    """Smooth colour with some grain, which compresses about as a photo does."""
    rng, file = np.random.default_rng(0), BytesIO()
    smooth = Image.fromarray(rng.integers(240, size=(8, 8, 3), dtype=np.uint8)).resize(size)
    grain = rng.integers(12, size=(*size[::-1], 1), dtype=np.uint8)
    Image.fromarray(np.asarray(smooth).clip(0, 240) + grain).save(file, kind, quality=90)
    return file.getvalue()


def data() -> None:
    report("`load_data`: the bundled images", ddpm_np.load_data, 3)
    cases = ("png", (32, 32), 5_000), ("png", (32, 32), 50_000), ("jpeg", (4000, 3000), 200)
    for kind, size, count in cases:
        with tempfile.TemporaryDirectory() as folder:
            content = picture(kind, size)
            for index in range(count):
                Path(folder, f"{index}.{kind}").write_bytes(content)
            files = f"{count:,} {kind.upper()} files of {size[0]}x{size[1]}"
            report(f"`load_data`: {files}", partial(ddpm_np.load_data, folder))


def models() -> None:
    paper = run("paper", preset="cifar10")
    header, vectors = load_checkpoint(Path(paper, "checkpoint.npz"), *VECTORS)
    save = partial(save_checkpoint, Path("copy.npz"), header, UNet(header.unet).layout, vectors)
    report("The paper's network: saving a checkpoint", save)
    report("The paper's network: `load` from a checkpoint", partial(ddpm_np.load, paper), 3)
    report("The paper's network: `load` from diffusers", partial(ddpm_np.load, paper_folder()), 3)
    report("The paper's network: `export`", partial(ddpm_np.export, paper))
    images = ddpm_np.load_data().images[:1000]
    report("`evaluate`: 1,000 images, `small`", partial(ddpm_np.evaluate, run("small"), images))
    with redirect_stdout(StringIO()):
        taken = seconds(ddpm_np.check)
    print(f"| `check` | {taken:.3g} s |")


def extensions() -> None:
    plain, classes = ddpm_np.load(run("small")), ddpm_np.load(run("classes", conditional=True))
    hybrid, image = ddpm_np.load(run("hybrid", loss="hybrid")), ddpm_np.load_data().images[0]
    requests = {
        "ancestral sampling": (plain, {}),
        "DDIM": (plain, {"sampler": "ddim"}),
        "DPM-Solver++": (plain, {"sampler": "dpm++"}),
        "A learned variance": (hybrid, {}),
        "A class": (classes, {}),
        "Guidance": (classes, {"guidance": 3}),
        "Inpainting": (plain, {"inpaint": image, "mask": np.eye(28)}),
        "Editing": (plain, {"edit": image}),
        "Upscaling": (plain, {"upscale": image[::4, ::4]}),
    }
    compare({name: partial(m.sample, steps=15, **how) for name, (m, how) in requests.items()})

    recipes = {"training": {}, "`--loss hybrid`": {"loss": "hybrid"}}
    recipes |= {"`--conditional`": {"conditional": True}, "Muon": {"optimizer": "muon"}}
    compare({name: training_step(options) for name, options in recipes.items()}, rounds=50)


def training_step(options: dict[str, object]) -> Call:
    run = new_run(None, options)
    run.backend = ddpm_np.select_backend("cpu")
    run.start()
    return partial(next, trainer(run)(run.state, run.plan.recipe))


def output() -> None:
    model = ddpm_np.load(run("small"))
    report("`Model.sample`: 10,000 images, one step", partial(model.sample, 10_000, steps=1))
    flags = "--model", "small", "--steps", "1", "--num-samples", "10000"
    report("`sample.py`: the same, written as PNGs", command("sample.py", *flags))


PARTS = {"start-up": start_up, "data": data, "models": models}
PARTS |= {"extensions": extensions, "output": output}

if __name__ == "__main__":
    progress.silence()
    print("| What | Time |\n|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for part in sys.argv[1:] or PARTS:
            PARTS[part]()
        os.chdir(ROOT)
