"""Files on disk: the cache, atomic writes, CSV tables, output directories and format migrations."""
