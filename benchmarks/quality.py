"""Score samples against held-out Fashion-MNIST. Lower is better. Needs the `peers` extra.

    python sample.py --steps 50 --num-samples 1000 --out samples/scored
    python benchmarks/quality.py samples/scored/samples.npz

The score is the Frechet distance to the 10,000 test images, in the features of a small classifier
trained on the 60,000 training images. The classifier is trained on first use, and kept.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
import torch
from torch import nn

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")  # apt install dataset-fashion-mnist
CLASSIFIER = Path(__file__).parent / "classifier.npz"


def read_split(folder: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    images = gzip.decompress((folder / f"{split}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((folder / f"{split}-labels-idx1-ubyte.gz").read_bytes())
    pixels = np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28, 1)
    return pixels, np.frombuffer(labels, np.uint8, offset=8)


def as_input(images: np.ndarray) -> torch.Tensor:
    return torch.tensor(images).permute(0, 3, 1, 2) / 127.5 - 1


def classifier(folder: Path) -> nn.Sequential:
    torch.manual_seed(0)
    net = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, 64), nn.ReLU(), nn.Linear(64, 10)),
    )
    if not CLASSIFIER.exists():
        images, labels = read_split(folder, "train")
        x, y = as_input(images), torch.tensor(labels).long()
        adam = torch.optim.Adam(net.parameters())
        for lr in (2e-3, 2e-3, 3e-4):
            adam.param_groups[0]["lr"] = lr
            for batch in torch.randperm(len(x)).split(128):
                adam.zero_grad()
                nn.functional.cross_entropy(net(x[batch]), y[batch]).backward()
                adam.step()
        np.savez(CLASSIFIER, **{name: value.numpy() for name, value in net.state_dict().items()})
    net.load_state_dict({name: torch.tensor(value) for name, value in np.load(CLASSIFIER).items()})
    return net.requires_grad_(False)


def frechet_distance(a: np.ndarray, b: np.ndarray) -> float:
    cov_a, cov_b = np.cov(a.T), np.cov(b.T)
    shared = np.sqrt(np.linalg.eigvals(cov_a @ cov_b).real.clip(0)).sum()
    return float(((a.mean(0) - b.mean(0)) ** 2).sum() + np.trace(cov_a + cov_b) - 2 * shared)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("samples", nargs="+", help="samples.npz files")
    parser.add_argument("--data", type=Path, default=DEBIAN_FOLDER, help="the gzipped IDX files")
    args = parser.parse_args()

    net = classifier(args.data)
    held_out, labels = read_split(args.data, "t10k")
    accuracy = (net(as_input(held_out)).argmax(1).numpy() == labels).mean()
    print(f"the classifier's test accuracy: {accuracy:.1%}")

    def features(images: np.ndarray) -> np.ndarray:
        return net[:-1](as_input(images)).double().numpy()

    sets = {path: np.load(path)["arr_0"] for path in args.samples}
    sets["as many real images"] = read_split(args.data, "train")[0][: len(sets[args.samples[0]])]
    target = features(held_out)
    for name, images in sets.items():
        print(f"{frechet_distance(features(images), target):7.2f}  {name}")
    for path in args.samples:
        if (asked := np.load(path).get("arr_1")) is not None:  # from a conditional model
            agreed = (net(as_input(sets[path])).argmax(1).numpy() == asked).mean()
            print(f"{agreed:7.1%}  of {path} are of the class that was asked for")


if __name__ == "__main__":
    main()
