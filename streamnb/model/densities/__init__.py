"""One file for each family of densities, and the running statistics that they share."""
