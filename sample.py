"""Make images with a trained model. The sampler itself is in ddpm_np/sampling.py."""

import sys

from ddpm_np.app.main import main

if __name__ == "__main__":
    sys.exit(main(command="sample"))
