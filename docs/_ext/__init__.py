"""The site's Sphinx extensions, one job each."""
