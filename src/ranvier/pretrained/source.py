"""All that a repository says about a model, besides the weights."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping

from ranvier.core.tensor import Tensor
from ranvier.pretrained.configuration import Config
from ranvier.pretrained.network import Network, Task
from ranvier.pretrained.repository import Files
from ranvier.pretrained.tokenizing import Tokenizer


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Source:
    """What `load` found. Every `Pretrained` that is made from another shares it."""

    files: Files
    #: That of config.json, with the labels that `load` was given.
    config: Config
    task: Task
    network: Network
    #: The stored tensors that the model has no use for, by name.
    spare: Mapping[str, Tensor]

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """The repository's tokenizer. A folder may have none, and still give a model."""
        # A prompt is never cut short.
        return Tokenizer(self.files, None if self.task == "generate" else self.network.context)
