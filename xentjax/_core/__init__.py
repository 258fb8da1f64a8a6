"""What every layer uses: dtypes, trees, meshes, and the marks that layers leave in a jaxpr."""
