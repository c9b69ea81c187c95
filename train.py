"""Train a diffusion model. The loop itself is in ddpm_np/training.py."""

import sys

from ddpm_np.app.main import main

if __name__ == "__main__":
    sys.exit(main(command="train"))
