"""All that a repository says about a model, besides the weights."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping

from ranvier.core.errors import UnsupportedError
from ranvier.core.tensor import Tensor
from ranvier.data.pictures import require_pillow
from ranvier.pretrained.configuration import Config
from ranvier.pretrained.network import Network, Task
from ranvier.pretrained.preprocessing import Preprocessor, read_preprocessor
from ranvier.pretrained.repository import Files
from ranvier.pretrained.tokenizing import Tokenizer
from ranvier.storage.errors import quoted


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
        if self.network.vision is not None:
            raise UnsupportedError(f"{quoted(self.files.origin)} takes no text. Use preprocess.")
        # A prompt is never cut short.
        return Tokenizer(self.files, None if self.task == "generate" else self.network.context)

    @functools.cached_property
    def preprocessor(self) -> Preprocessor:
        """What the repository does to an image. A folder may not say, and still give a model."""
        if self.network.vision is None:
            raise UnsupportedError(f"{quoted(self.files.origin)} takes no images. Use tokenize.")
        require_pillow("Giving images to a pretrained model")
        config = self.files.config("preprocessor_config.json", required=True)
        channels = self.network.example.shape[-1]
        return read_preprocessor(config, self.network.vision.processor, channels)
