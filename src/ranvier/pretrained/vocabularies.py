"""Reading a tokenizer: from tokenizer.json, or from the vocabularies of older repositories."""

from typing import Any

from ranvier.core.errors import MissingExtraError, MissingFileError
from ranvier.pretrained.configuration import Config
from ranvier.pretrained.extra import library
from ranvier.pretrained.repository import Files
from ranvier.storage.errors import interpreting, quoted

_ROLES = ("unk_token", "cls_token", "sep_token", "pad_token", "mask_token")
_BERT = dict(zip(_ROLES, ("[UNK]", "[CLS]", "[SEP]", "[PAD]", "[MASK]"), strict=True))
_ROBERTA = dict(zip(_ROLES, ("<unk>", "<s>", "</s>", "<pad>", "<mask>"), strict=True))
_GPT2 = {"eos_token": "<|endoftext|>"}
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_tokenizer(files: Files) -> Any:
    """The repository's `tokenizers.Tokenizer`."""
    tokenizers = library("tokenizers")
    # Version 1 has another interface, and its errors below would be blamed on the file.
    if not tokenizers.__version__.startswith("0."):
        raise MissingExtraError(
            f"Ranvier cannot use tokenizers {tokenizers.__version__}. Install the version that "
            "its 'pretrained' extra asks for: pip install \"tokenizers<1\"."
        )
    config = files.config("tokenizer_config.json")
    config.require(auto_map={}, fast_tokenizer_files=[])
    config = config.changed(**files.config("special_tokens_map.json").options)
    readers = {"tokenizer.json": _whole, "vocab.txt": _word_pieces, "vocab.json": _byte_pairs}
    for name, read in readers.items():
        if name in files:
            splits_special = config.flag("split_special_tokens")
            with interpreting(files.path(name)):
                made = read(tokenizers, files, config)
            made.encode_special_tokens = splits_special
            return made
    raise MissingFileError(
        f"{quoted(files.origin)} has no tokenizer.json, vocab.txt or vocab.json, so it cannot read "
        "text. Save its tokenizer there with transformers' save_pretrained."
    )


def _whole(tokenizers: Any, files: Files, config: Config) -> Any:
    """That of tokenizer.json. Where tokenizer_config.json differs, transformers follows that."""
    made = tokenizers.Tokenizer.from_str(files.text("tokenizer.json"))
    kind = config.get("tokenizer_class", files.config("config.json").get("model_type"))
    kind = kind.lower().removesuffix("fast").removesuffix("tokenizer")
    is_bert = isinstance(made.normalizer, tokenizers.normalizers.BertNormalizer)
    if is_bert and kind in ("bert", "distilbert"):
        made.normalizer = _bert_normalizer(tokenizers, config)
    is_bytes = isinstance(made.pre_tokenizer, tokenizers.pre_tokenizers.ByteLevel)
    if is_bytes and kind in ("roberta", "gpt2"):
        made.pre_tokenizer.add_prefix_space = config.flag("add_prefix_space")
    _add_tokens(tokenizers, made, files, config, {})
    return made


def _bert_normalizer(tokenizers: Any, config: Config) -> Any:
    return tokenizers.normalizers.BertNormalizer(
        handle_chinese_chars=config.flag("tokenize_chinese_chars", True),
        strip_accents=config.get("strip_accents"),
        lowercase=config.flag("do_lower_case", True),
    )


def _word_pieces(tokenizers: Any, files: Files, config: Config) -> Any:
    _require_class(config, "Bert", "DistilBert")
    config.require(do_basic_tokenize=True, never_split=[])
    lines = files.text("vocab.txt").removesuffix("\n").split("\n")
    ids = {line.removesuffix("\r"): index for index, line in enumerate(lines)}
    special = _special_tokens(config, _BERT)
    made = tokenizers.Tokenizer(tokenizers.models.WordPiece(ids, unk_token=special["unk_token"]))
    made.normalizer = _bert_normalizer(tokenizers, config)
    made.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    made.decoder = tokenizers.decoders.WordPiece()
    ends = _add_tokens(tokenizers, made, files, config, special)
    made.post_processor = tokenizers.processors.BertProcessing(ends["sep_token"], ends["cls_token"])
    return made


def _byte_pairs(tokenizers: Any, files: Files, config: Config) -> Any:
    _require_class(config, "Roberta", "GPT2")
    config.require(add_bos_token=False, add_eos_token=False)
    is_roberta = files.config("config.json").get("model_type") == "roberta"
    lines = files.text("merges.txt").splitlines()
    merges = [tuple(line.split(" ")) for line in lines if line and not line.startswith("#version")]
    made = tokenizers.Tokenizer(tokenizers.models.BPE(files.json("vocab.json"), merges))
    spaced = config.flag("add_prefix_space")
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=spaced)
    made.decoder = tokenizers.decoders.ByteLevel()
    special = _special_tokens(config, _ROBERTA if is_roberta else _GPT2)
    ends = _add_tokens(tokenizers, made, files, config, special)
    if is_roberta:
        around = ends["sep_token"], ends["cls_token"]
        made.post_processor = tokenizers.processors.RobertaProcessing(*around)
    return made


def _require_class(config: Config, *stems: str) -> None:
    """Other tokenizers have files of the same names, and split words in other ways."""
    classes = {f"{stem}Tokenizer{kind}": None for stem in stems for kind in ("", "Fast")}
    if config.get("tokenizer_class", next(iter(classes))) not in classes:
        raise config.unsupported("tokenizer_class", "Save the tokenizer as a tokenizer.json.")


def _special_tokens(config: Config, defaults: dict[str, str]) -> dict[str, str]:
    given = {role: config.get(role, default) for role, default in defaults.items()}
    return {role: x["content"] if isinstance(x, dict) else x for role, x in given.items()}


def _add_tokens(
    tokenizers: Any, made: Any, files: Files, config: Config, special: dict[str, str]
) -> dict[str, tuple[str, int]]:
    """Add the tokens that are never split, and give the special ones with their ids."""
    made.add_special_tokens([x for x in special.values() if made.token_to_id(x) is not None])
    added = {id_: {"content": x} for x, id_ in files.config("added_tokens.json").options.items()}
    added |= {int(id_): x for id_, x in config.section("added_tokens_decoder").options.items()}
    known = made.get_added_tokens_decoder()
    for id_, token in sorted(added.items()):
        flags = {name: token[name] for name in _TOKEN_FLAGS if name in token}
        if id_ in known and not flags:
            continue
        made.add_tokens([tokenizers.AddedToken(token["content"], **flags)])
        if made.token_to_id(token["content"]) != id_:
            raise ValueError(f"the added token {token['content']!r} cannot have the id {id_}")
    return {role: (token, made.token_to_id(token)) for role, token in special.items()}
