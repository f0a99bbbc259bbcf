"""Other projects' interfaces over our parts: their names, their bytes and their order of samples."""
