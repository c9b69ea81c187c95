"""The GPU backends: the plain operations on CuPy, and fast ones that are compared with them."""
