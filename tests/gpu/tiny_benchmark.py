"""benchmarks/gpu.py at a tiny size. Its worker processes import this file too."""

from benchmarks import gpu

make_plan, tiny = gpu.make_plan, {"width": 8, "multipliers": [1], "blocks": 1}
gpu.make_plan = lambda preset, shape, options: make_plan(preset, shape, options | tiny)
gpu.SHAPES = {"cifar10": (4, 4, 3), "small": (4, 4, 1)}
gpu.TORCH_DEVICE, gpu.FILLER_SIDE = "cpu", 2

if __name__ == "__main__":
    gpu.main()
