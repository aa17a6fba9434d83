"""Safetensors files with a checksum in their own header, so that one rename replaces both."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from neuralkg_sf.errors import UserError
from neuralkg_sf.files import read_bytes, write_atomically

_CHECKSUM_KEY = "sha256"


def write_tensor_file(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Replace `path` atomically by a file with `tensors` and their checksum."""
    contiguous = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
    metadata = {_CHECKSUM_KEY: _compute_checksum(contiguous)}
    write_atomically(path, safetensors.torch.save(contiguous, metadata))


def read_tensor_file(path: Path) -> tuple[dict[str, Tensor], bool]:
    """Return the CPU tensors in `path`, and whether the file has a checksum.

    Raises:
        UserError: If the file is unreadable or malformed, or its checksum does not match.
    """
    content = read_bytes(path)
    try:
        tensors = safetensors.torch.load(content)
    except SafetensorError as error:
        raise UserError(f"{path} is damaged: {error}.") from error
    # `safe_open` would open the path again, which a training process may have replaced meanwhile.
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    checksum = (header.get("__metadata__") or {}).get(_CHECKSUM_KEY)
    if checksum is not None and checksum != _compute_checksum(tensors):
        raise UserError(f"{path} is damaged: its checksum does not match its content.")
    return tensors, checksum is not None


def _compute_checksum(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for key, tensor in sorted(tensors.items()):
        digest.update(f"{key} {tensor.dtype} {list(tensor.shape)}".encode())
        if tensor.numel():
            digest.update(tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data)
    return digest.hexdigest()
