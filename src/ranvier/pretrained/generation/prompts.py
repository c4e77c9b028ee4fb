"""Prompts to completions, by a repository's tokenizer, chat template and generation settings."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, TypeAlias

from ranvier.core import lazy
from ranvier.core.arguments import whole_number
from ranvier.core.errors import ArgumentError, DTypeError, UnsupportedError
from ranvier.pretrained.configuration import Config
from ranvier.pretrained.extra import library
from ranvier.pretrained.generation.batch import Completion
from ranvier.pretrained.generation.sampling import Sampling
from ranvier.pretrained.generation.transcript import Transcript
from ranvier.pretrained.source import Source
from ranvier.storage.errors import quoted

#: A text to go on from, or the messages of a chat.
Prompt: TypeAlias = str | Sequence[Mapping[str, Any]]

# What would change the greedy text of transformers, each with the value at which it does not.
_NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "penalty_alpha"), 0),
    **dict.fromkeys(("num_beams", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens"), []),  # noqa: RUF024
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "sequence_bias")),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config")),
    **dict.fromkeys(("dola_layers", "constraints", "force_words_ids")),
    "token_healing": False,
    "encoder_no_repeat_ngram_size": 0,
}


@dataclasses.dataclass(frozen=True)
class Tokenized:
    """A text to go on from, as its ids."""

    ids: list[int]


def as_prompts(given: Any) -> tuple[list[Any], bool]:
    """The prompts in one prompt or in any ordered collection of them, and whether it was one."""
    is_other = isinstance(given, str | bytes | Mapping | Set) or hasattr(given, "columns")
    if is_other or not isinstance(given, Iterable):
        return [given], True
    items = list(given)
    is_chat = any(isinstance(item, Mapping) for item in items)
    return [items] if is_chat else items, is_chat


def completions(
    source: Source,
    prompts: Sequence[Prompt | Tokenized],
    max_tokens: int,
    sampling: Sampling,
    stop: str | Sequence[str],
) -> list[Completion]:
    """A completion that has yet to start for each prompt. Every argument is checked here."""
    files, context = source.files, source.network.context
    if source.task != "generate" or context is None:
        raise UnsupportedError(
            f"{quoted(files.origin)} has no head that predicts the next token, so it writes no "
            "text. Load a causal language model, such as 'HuggingFaceTB/SmolLM2-135M-Instruct'."
        )
    max_tokens = whole_number("max_tokens", max_tokens, least=1)
    name = "generation_config.json"
    settings = files.config(name) if name in files else source.config
    settings.require(**_NEUTRAL)
    if not (penalty := settings.number("repetition_penalty", 1.0)):
        raise settings.malformed("repetition_penalty", "above 0")
    stops = _stops(stop) + _stops(settings.get("stop_strings", ()))
    tokenizer = source.tokenizer.backend
    decode = functools.partial(tokenizer.decode, skip_special_tokens=True)
    # A special token has no text in which its name could be found.
    named = {tokenizer.token_to_id(each) for each in stops} - {None}
    ends = _end_tokens(settings, source.config) | {x for x in named if not decode([x])}

    def completion(index: int, prompt: Prompt | Tokenized) -> Completion:
        ids = _ids(source, prompt)
        which = "The prompt" if len(prompts) == 1 else f"Prompt {index}"
        if not ids:
            raise ArgumentError(f"{which} has no tokens. Give the model some text to go on from.")
        if len(ids) > context:
            raise ArgumentError(
                f"{which} has {len(ids)} tokens, but the model's context is {context}. Shorten it."
            )
        transcript = Transcript(decode, ids if isinstance(prompt, str | Tokenized) else [], stops)
        room = min(max_tokens, context - len(ids) + 1)  # The last token is never read.
        return Completion(ids, room, ends, penalty, sampling, transcript)

    return [completion(index, prompt) for index, prompt in enumerate(prompts)]


def _stops(stop: Any) -> list[str]:
    stops = [stop] if isinstance(stop, str) else [] if stop is None else stop
    if not isinstance(stops, list | tuple) or not all(isinstance(x, str) and x for x in stops):
        raise ArgumentError(f"stop is a string that is not empty, or a list of such, not {stop!r}.")
    return list(stops)


def _end_tokens(settings: Config, config: Config) -> set[int]:
    source = config if settings.get("eos_token_id") is None else settings
    given = source.get("eos_token_id", [])
    ids = given if isinstance(given, list) else [given]
    if not all(type(each) is int for each in ids):
        raise source.malformed("eos_token_id", "an id or a list of ids")
    return set(ids)


def _ids(source: Source, prompt: object) -> list[int]:
    if isinstance(prompt, Tokenized):
        return prompt.ids
    if isinstance(prompt, str):
        return source.tokenizer.encode([prompt])["ids"][0]
    if not isinstance(prompt, list | tuple) or not prompt:
        raise DTypeError(
            'A prompt is a string, or a list of messages such as {"role": "user", "content": '
            f'"Hi"}}, but got {prompt!r:.80}.'
        )
    library("jinja2")
    text = lazy.load("ranvier.pretrained.generation.chat").render(source.files, prompt)
    # The template has put in the special tokens.
    return source.tokenizer.encode([text], special=False)["ids"][0]
