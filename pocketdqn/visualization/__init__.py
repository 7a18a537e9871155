"""Progress output, plots and video."""
