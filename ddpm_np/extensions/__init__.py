"""What goes beyond plain DDPM, one idea a file. The method never imports these."""
