"""The check that an argument is where a model's arrays are."""

import torch
from torch import Tensor


def check_device(name: str, tensor: Tensor, owner: str, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(
            f"{name} is on {tensor.device}, but {owner} is on {device}. Move one with .to(device)."
        )
