"""Randomness derived from what it is for, so that no result depends on the order of events."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(seed: int, *purpose: str | int) -> int:
    """Return a 63-bit seed that is the same for the same arguments on every machine."""
    digest = hashlib.sha256(json.dumps([seed, *purpose]).encode()).digest()
    return int.from_bytes(digest[:8], "big") >> 1


def numpy_generator(seed: int, *purpose: str | int) -> np.random.Generator:
    """Return a generator that depends on the seed and the purpose alone."""
    return np.random.default_rng(derive_seed(seed, *purpose))


@contextmanager
def seeded_initialisation(seed: int, *purpose: str | int) -> Iterator[None]:
    """Seed the layers built inside, and leave the caller's global generator as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, *purpose))
        yield


@contextmanager
def seeded_layers(device: torch.device, seed: int, *purpose: str | int) -> Iterator[None]:
    """Also seed what layers draw as they run, which on a GPU comes from its own generator."""
    gpus = [] if device.type == "cpu" else [device]
    with (
        torch.random.fork_rng(gpus, device_type=device.type),
        seeded_initialisation(seed, *purpose),
    ):
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(derive_seed(seed, *purpose))
        elif device.type == "mps":
            torch.mps.manual_seed(derive_seed(seed, *purpose))
        yield
