"""report.html. Matplotlib is imported only by the modules that draw."""
