"""`pneumo cache`: describe the contents of the cache."""

from pneumo_keras.storage.cache import CACHE_SECTIONS, get_cache_root, list_cache_paths


def format_cache_usage() -> str:
    """Return the cache directory, and the size and description of each of its sections."""
    lines = [str(get_cache_root())]
    for section, (description, _) in CACHE_SECTIONS.items():
        byte_count = sum(path.stat().st_size for path in list_cache_paths(section) if path.is_file())
        lines.append(f"  {section:10}{byte_count / 1e6:10,.1f} MB  {description}")
    return "\n".join(lines)
