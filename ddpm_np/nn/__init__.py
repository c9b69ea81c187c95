"""The U-Net, with every backward pass written by hand."""
