"""Normalize the GPU names that users and drivers write."""

import re

_IGNORED_WORDS = re.compile(
    r"nvidia|amd|intel|habana|geforce|tesla|instinct|blackwell|generation|edition|workstation"
    r"|server|oam|sxm\d*|pcie|nvl\d*|hbm\de?|\d+g(i?b)"
)
_GAUDI_BOARDS = {"hl205": "gaudi", "hl225": "gaudi2", "hl325": "gaudi3", "hl338": "gaudi3"}


def normalize_gpu_name(name: str) -> str:
    """Return the chip name: `h100` for H100_SXM and for NVIDIA H100 80GB HBM3."""
    words = re.findall(r"[a-z0-9]+", name.lower())
    key = "".join(word for word in words if not _IGNORED_WORDS.fullmatch(word))
    return _GAUDI_BOARDS.get(key[:5], key)
