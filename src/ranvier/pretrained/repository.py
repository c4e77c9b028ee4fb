"""A model's files: in a folder, or on the Hub and then in huggingface_hub's cache."""

from __future__ import annotations

import dataclasses
import fnmatch
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ranvier import storage
from ranvier.core.errors import ArgumentError, DTypeError, FormatError, MissingFileError, printable
from ranvier.core.tensor import Tensor
from ranvier.pretrained.configuration import Config
from ranvier.pretrained.extra import library
from ranvier.pretrained.progress import download_bars
from ranvier.storage.errors import StrPath, accessing, interpreting, quoted, require_regular_file

WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"

#: Globs for all that is read besides the weights.
DESCRIPTIONS = (
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.txt", "vocab.json", "merges.txt", "chat_template.jinja"),
    *("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"),
    "[0-9]_*/config.json",
)
# The weights of the modules of sentence-transformers that follow the model.
_MODULE_WEIGHTS = f"[0-9]_*/{WEIGHTS}"


@dataclasses.dataclass(frozen=True)
class Files:
    """The small files that describe a model. They are in memory, and so outlive their folder."""

    #: The repository or folder, as messages name it.
    origin: str
    contents: Mapping[str, bytes] = dataclasses.field(repr=False)
    #: By file, the few tensors of the modules that follow the model.
    tensors: Mapping[str, Mapping[str, Tensor]] = dataclasses.field(repr=False)

    def __contains__(self, name: str) -> bool:
        return name in self.contents

    def text(self, name: str) -> str:
        """The text of a file that must be there."""
        if name not in self:
            raise MissingFileError(f"{quoted(self.origin)} has no {printable(name)}.")
        with interpreting(self.path(name)):
            return self.contents[name].decode()

    def json(self, name: str) -> Any:
        """What a JSON file holds."""
        with interpreting(self.path(name)):
            return json.loads(self.text(name))

    def config(self, name: str, *, required: bool = False) -> Config:
        """The options in a JSON file. One that is absent has none, unless it is `required`."""
        options = self.json(name) if required or name in self else {}
        if not isinstance(options, dict):
            raise FormatError(f"{quoted(self.path(name))} must hold a JSON object of options.")
        return Config(quoted(self.path(name)), options)

    def path(self, name: str) -> str:
        """A file, as messages name it."""
        return f"{self.origin}/{name}"


class Repository:
    """Where a model comes from. Its weights are not fetched until they are asked for."""

    def __init__(self, name_or_folder: StrPath, revision: str | None) -> None:
        if not isinstance(name_or_folder, str | os.PathLike):
            raise DTypeError(
                "A model is given by its name on the Hugging Face Hub, or by a folder, and not by "
                f"a {type(name_or_folder).__name__}."
            )
        if not isinstance(revision, str | None):
            raise DTypeError(f"revision is a branch, a tag or a commit, but is {revision!r}.")
        self._name = os.fspath(name_or_folder)
        self._is_local = _is_path(name_or_folder)
        if not self._is_local:
            self._folder = self._download(revision, *DESCRIPTIONS, _MODULE_WEIGHTS, _INDEX)
        elif revision is not None:
            raise ArgumentError(f"{quoted(self._name)} is a folder, which has no revisions.")
        else:
            self._folder = Path(self._name).expanduser()
        descriptions = self._read_descriptions()
        tensors = {
            path.relative_to(self._folder).as_posix(): _read_tensors(path)
            for path in self._folder.glob(_MODULE_WEIGHTS)
        }
        self.files = Files(self._name, descriptions, tensors)

    def tensors(self) -> dict[str, Tensor]:
        """Every tensor of the checkpoint, by name."""
        if not self._is_local:  # The folder is named after the commit, which a branch may leave.
            is_sharded = (self._folder / _INDEX).exists()
            self._download(self._folder.name, *(self._shards() if is_sharded else [WEIGHTS]))
        for name in (WEIGHTS, _INDEX):
            if (path := self._folder / name).exists():
                return _read_tensors(path)
        raise MissingFileError(
            f"{quoted(self._name)} has no {WEIGHTS}. A pickled checkpoint, such as "
            "pytorch_model.bin, could run code, so Ranvier never opens one. If you trust it, load "
            "it with transformers and call save_pretrained, which writes safetensors."
        )

    def _shards(self) -> list[str]:
        with interpreting(self._folder / _INDEX):
            index = json.loads((self._folder / _INDEX).read_bytes())
            names = set(index["weight_map"].values())
            return sorted(name for name in names if name.endswith(".safetensors"))

    def _read_descriptions(self) -> dict[str, bytes]:
        if not self._folder.is_dir():
            raise MissingFileError(
                f"{quoted(self._name)} is no folder. Give the folder that holds config.json, or a "
                "name on the Hugging Face Hub, such as 'sentence-transformers/all-MiniLM-L6-v2'."
            )
        contents = {}
        for pattern in DESCRIPTIONS:
            for path in sorted(self._folder.glob(pattern)):
                with accessing(path, "read"):
                    require_regular_file(path)
                    contents[path.relative_to(self._folder).as_posix()] = path.read_bytes()
        if "config.json" not in contents:
            raise MissingFileError(
                f"{quoted(self._name)} has no config.json, so it is no model in the format of "
                "transformers. Open a file of nn.save with nn.load."
            )
        return contents

    def _download(self, revision: str | None, *patterns: str) -> Path:
        hub, errors = library("huggingface_hub"), library("huggingface_hub.errors")
        name = quoted(self._name)
        try:
            with download_bars() as bar:
                folder = hub.snapshot_download(
                    self._name, revision=revision, allow_patterns=patterns, tqdm_class=bar
                )
            # Offline, a snapshot that another library began is given out with whatever it holds.
            # With no list of the repository's files, a missing one would pass for a default.
            hub.get_cached_repo_tree(self._name, revision=Path(folder).name)
        except errors.CachedRepoTreeNotFoundError as error:
            raise MissingFileError(
                f"The cache may hold only part of {name}, and the Hub cannot be asked for the "
                "rest. Load it once with a network and without HF_HUB_OFFLINE, or take the files "
                f"as they are by loading the folder {quoted(folder)}."
            ) from error
        except errors.RevisionNotFoundError as error:
            raise MissingFileError(f"{name} has no revision {revision!r}.") from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise MissingFileError(
                f"{name} is no folder, and no model on the Hugging Face Hub that you may read. "
                "Check the name. For a private or gated model, log in with `hf auth login`."
            ) from error
        except Exception as error:  # The HTTP client's own errors are no OSErrors.
            cause = printable(str(error.__cause__ or error).strip().partition("\n")[0][:200])
            what, doubted = f"{name} is not in the cache, and", "the name, the network"
            if missing := self._missing(revision, patterns):
                listed = ", ".join(map(printable, missing))
                what, doubted = f"{name} is only partly in the cache: {listed}", "the network"
            raise MissingFileError(
                f"{what} could not be downloaded ({cause}). Check {doubted} and HF_HUB_OFFLINE, "
                "or give a folder that holds the model."
            ) from error
        return Path(folder)

    def _missing(self, revision: str | None, patterns: tuple[str, ...]) -> list[str]:
        """The files of these patterns that the cache lists, but does not hold."""
        hub, errors = library("huggingface_hub"), library("huggingface_hub.errors")
        try:
            files = hub.get_cached_repo_tree(self._name, revision=revision)
        except (errors.CachedRepoTreeNotFoundError, OSError):
            return []
        return [
            file.path
            for file in files
            if any(fnmatch.fnmatchcase(file.path, pattern) for pattern in patterns)
            and not hub.try_to_load_from_cache(self._name, file.path, revision=revision)
        ]


def _read_tensors(path: Path) -> dict[str, Tensor]:
    tensors = storage.load(path, plain=True)
    if isinstance(tensors, dict) and all(type(x) is Tensor for x in tensors.values()):
        return tensors
    raise FormatError(f"{quoted(path)} is no checkpoint: a dict of tensors by name.")


def _is_path(name: StrPath) -> bool:
    """Whether `name` exists, or is written as no name on the Hub could be."""
    if not isinstance(name, str):
        return True
    return os.path.exists(name) or os.path.isabs(name) or name.startswith((".", "~"))
