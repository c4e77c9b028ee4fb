"""The base class of every layer, and the blocks that chain layers."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import re
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

from ranvier.core import habits
from ranvier.core.errors import ArgumentError, DTypeError, UnsupportedError, unknown_name
from ranvier.core.frozen import Frozen, declare, has_own_init
from ranvier.nn.nodes import ModelBase, Node

if TYPE_CHECKING:
    from ranvier.nn.model import Model
    from ranvier.nn.scope import Scope

_L = TypeVar("_L")


class _LayerType(type):
    """Notes where each layer is made, and explains arguments that do not fit."""

    def __call__(cls: type[_L], *args: Any, **options: Any) -> _L:
        try:
            layer: _L = type.__call__(cls, *args, **options)
        except TypeError:
            _check_options(cls, args, options)
            raise
        caller = sys._getframe(1)
        # Two plain values, shown only under debug=True. The stack is neither walked nor kept.
        vars(layer)["_origin"] = (caller.f_code.co_filename, caller.f_lineno)
        _check_name(vars(layer).get("name"))
        return layer

    @property
    def __signature__(cls) -> inspect.Signature:
        declare(cls)
        signature = inspect.signature(cls.__init__)  # type: ignore[misc]
        return signature.replace(parameters=list(signature.parameters.values())[1:])


def _check_options(cls: type, args: tuple[Any, ...], options: dict[str, Any]) -> None:
    habits.check_keywords(cls, options)
    signature = inspect.signature(cls)
    try:
        signature.bind(*args, **options)
    except TypeError as error:
        bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
        unknown = [option for option in options if option not in signature.parameters]
        if unknown and all(p.kind is not p.VAR_KEYWORD for p in bare):
            raise unknown_name(f"{cls.__name__} option", unknown[0], signature.parameters) from None
        takes = inspect.Signature(bare)
        raise ArgumentError(f"{cls.__name__}: {error}. It takes {takes}.") from None


def _check_name(name: object) -> None:
    if name is not None and (not isinstance(name, str) or not name or "/" in name):
        raise ArgumentError(
            f"A layer's name must be a non-empty string without '/', but it is {name!r}. "
            "To nest names, put the layers in nn.Block([...], name=...)."
        )


class Layer(Frozen, metaclass=_LayerType):
    """One step of a model: a frozen dataclass of options, with an `apply` method.

    Declare options as annotated fields, and check them in `__post_init__`. A layer holds no
    weights: `apply` asks its scope for them. Calling a layer on models gives a new model, and one
    layer object applied twice shares its parameters.

    >>> class Scale(nn.Layer):
    ...     start: float = 1.0
    ...
    ...     def apply(self, scope, x):
    ...         return x * scope.param("factor", x.shape[-1:], nn.initializers.full(self.start))
    >>> model = nn.Input("x") >> Scale(3.0)
    >>> x = np.ones((1, 2))
    >>> model.predict(model.init(x), x).tolist()
    [[3.0, 3.0]]
    """

    name: str | None = dataclasses.field(default=None, kw_only=True)

    #: Compute in the weights' dtype under mixed precision.
    full_precision: ClassVar[bool] = False
    #: Receive None for an absent optional input. Other layers are skipped, and give None.
    takes_absent: ClassVar[bool] = False
    #: Only moves elements about, so that logits can follow their probabilities through it.
    rearranges: ClassVar[bool] = False
    #: An output as long as the input has its positions, so a later layer's mask holds here too.
    keeps_positions: ClassVar[bool] = False
    #: Whether later layers see the padding of its input as zeros.
    ends_masks: ClassVar[bool] = False
    #: Runs a graph from another program. As of a user's code, nothing is assumed of it, and if it
    #: ends a model its outputs keep their dtypes.
    is_imported: ClassVar[bool] = False

    # Equal layers have parameters of their own, so each is only itself.
    __eq__, __hash__ = object.__eq__, object.__hash__

    def apply(self, scope: Scope, /, *inputs: Any, **keywords: Any) -> Any:
        """Compute the output from tensors, asking `scope` for weights and randomness."""
        raise UnsupportedError(f"{type(self).__name__} must define apply(self, scope, *inputs).")

    @property
    def output_count(self) -> int | None:
        """The length of the tuple that `apply` gives, if it gives one: lets a model be unpacked."""
        return None

    def copy(self, *, name: str | None = None) -> Self:
        """An equal layer with parameters of its own, called `name` or else named automatically."""
        _check_name(name)
        twin = _duplicate(self, {})
        vars(twin)["name"] = name
        return twin

    def __call__(self, *inputs: Model, **keywords: Model | Sequence[Model] | None) -> Model:
        """The model that applies this layer to the outputs of `inputs`."""
        if not inputs:
            raise DTypeError(f"Apply {type(self).__name__} to a model, such as nn.Input('x').")
        first: object = inputs
        while isinstance(first, tuple | list) and first:
            first = first[0]
        if not isinstance(first, ModelBase):
            raise not_a_model(self, first)
        return first._grown(self, inputs, keywords)

    def __rshift__(self, other: Layer) -> Block:
        require_layer(other)
        block = Block(())
        # Set directly: checking every member again would make a long chain quadratic.
        vars(block)["layers"] = _spliced(self) + _spliced(other)
        return block

    def __repr__(self) -> str:
        fields = sorted(dataclasses.fields(self), key=lambda field: field.kw_only is True)
        defaults = {field.name: field.default for field in fields if field.init}
        options = options_of(self)
        shown = [
            f"{option}={_show(value)}"
            for option, value in (
                {k: options[k] for k in defaults if k in options} | options
            ).items()
            if value is not defaults.get(option) and _show(value) != _show(defaults.get(option))
        ]
        named = [] if self.name is None else [f"name={self.name!r}"]
        return f"{type(self).__name__}({', '.join(shown + named)})"

    def _assign(self, name: str, value: Any) -> None:
        if "_origin" in vars(self):
            complaint = f"A layer cannot change; make one with this {name}."
            raise dataclasses.FrozenInstanceError(complaint)
        object.__setattr__(self, name, value)

    def _takes(self, keyword: str) -> bool:
        parameters = _apply_signature(type(self)).parameters
        return keyword in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())

    def _attach(
        self, inputs: tuple[Node, ...], keywords: Mapping[str, Node], within: tuple[Layer, ...]
    ) -> Node:
        """The graph of this layer applied to `inputs`, inside the named blocks `within`."""
        # Any layer can be given a mask, which then travels with its input.
        passed = tuple(keyword for keyword in keywords if keyword != "mask" or self._takes(keyword))
        _check_call(type(self), len(inputs), passed)
        return Node(self, inputs, keywords, within)


class Composite(Layer):
    """A layer that stands for several: applying it adds its members to the graph."""

    @property
    def _members(self) -> Sequence[Layer]:
        """The layers that it holds."""
        raise NotImplementedError

    def _takes(self, keyword: str) -> bool:
        return any(member._takes(keyword) for member in self._members)

    def _inside(self, within: tuple[Layer, ...]) -> tuple[Layer, ...]:
        return within if self.name is None else (*within, self)

    def _check_keywords(self, keywords: Mapping[str, Node]) -> None:
        for keyword in keywords:
            if keyword != "mask" and not self._takes(keyword):
                raise ArgumentError(f"No layer in this {type(self).__name__} takes {keyword}=.")


class Block(Composite):
    """Layers applied one after another; `a >> b` makes one.

    `mask=` goes to every member, and another keyword to those that take it. A block's name is put
    before the names of its members, so that they can be frozen or loaded together.

    >>> encoder = nn.Block([nn.Dense(8), nn.Dense(4)], name="encoder")
    >>> list((nn.Input("x") >> encoder >> nn.Dense(1)).layers)
    ['encoder/dense_0', 'encoder/dense_1', 'dense_0']
    """

    layers: Sequence[Layer]

    def __post_init__(self) -> None:
        layers: Sequence[Any] = (
            self.layers if isinstance(self.layers, list | tuple) else [self.layers]
        )
        for layer in layers:
            require_layer(layer)
        vars(self)["layers"] = tuple(member for layer in layers for member in _spliced(layer))

    @property
    def _members(self) -> Sequence[Layer]:
        return self.layers

    def _attach(
        self, inputs: tuple[Node, ...], keywords: Mapping[str, Node], within: tuple[Layer, ...]
    ) -> Node:
        self._check_keywords(keywords)
        for layer in self.layers:
            inputs = (attach_member(layer, inputs, keywords, self._inside(within)),)
        if len(inputs) != 1:
            raise DTypeError(f"An empty Block passes on one input, but it got {len(inputs)}.")
        return inputs[0]


def attach_member(
    layer: Layer, inputs: tuple[Node, ...], keywords: Mapping[str, Node], within: tuple[Layer, ...]
) -> Node:
    """Apply a member of a block, with those of the block's keywords that it takes."""
    taken = {name: node for name, node in keywords.items() if name == "mask" or layer._takes(name)}
    return layer._attach(inputs, taken, within)


def options_of(layer: Layer) -> dict[str, Any]:
    """What a layer was made from, but for its name."""
    if has_own_init(type(layer)):
        names = [name for name in vars(layer) if name != "_origin"]
    else:
        names = [field.name for field in dataclasses.fields(layer) if field.init]
    return {name: getattr(layer, name) for name in names if name != "name"}


def with_options(cls: type[Layer], options: Mapping[str, Any]) -> Layer:
    """The layer for which `options_of` gives `options`, which may hold its name too."""
    if not has_own_init(cls):
        return cls(**options)
    # These are the attributes that `__init__` made of its arguments, and not the arguments.
    _check_name(options.get("name"))
    layer = object.__new__(cls)
    vars(layer).update(options, _origin=("a saved model", 0))
    return layer


@functools.lru_cache(maxsize=256)
def snake_case(class_name: str) -> str:
    """The stem of automatic names: `conv_lstm` for ConvLSTM."""
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", class_name)
    return words.lstrip("_").lower()


def require_layer(value: object) -> None:
    """Raise if something else is where a layer belongs."""
    if isinstance(value, Layer):
        return
    if isinstance(value, _LayerType):
        hint = f"Make one from the class: {value.__name__}(...)."
    elif hasattr(type(value), "predict"):
        hint = "A model can only start a chain. To reuse layers, chain them without an Input."
    elif callable(value):
        hint = "Wrap a function in nn.Lambda(fn)."
    else:
        hint = "Use a layer such as nn.Dense(8) or nn.Activation('relu')."
    raise DTypeError(f"Expected a layer, but got a {type(value).__name__}. {hint}")


def not_a_model(layer: Layer, value: object) -> DTypeError:
    """The error for something else where a layer's input belongs."""
    return DTypeError(
        f"A layer is applied to models, but {type(layer).__name__} got a "
        f"{type(value).__name__}. Start from nn.Input(name) or nn.Constant(array). Inside "
        "another layer, use scope.apply(name, layer, x); for plain tensors, see nn.functional."
    )


def _spliced(layer: Layer) -> tuple[Layer, ...]:
    """What `layer` adds to a block. One that is itself a block with no name adds its members."""
    return tuple(layer.layers) if type(layer) is Block and layer.name is None else (layer,)


def _duplicate(value: _L, twins: dict[int, Any]) -> _L:
    """Copy the layers in `value`. One that occurs twice is copied once, and so stays shared."""
    twin: Any = value
    if isinstance(value, Layer):
        if id(value) not in twins:
            twins[id(value)] = object.__new__(type(value))
            vars(twins[id(value)]).update(_duplicate(vars(value), twins))
        twin = twins[id(value)]
    elif type(value) in (tuple, list):
        twin = type(twin)(_duplicate(item, twins) for item in twin)
    elif type(value) is dict:
        twin = {key: _duplicate(item, twins) for key, item in twin.items()}
    return twin  # type: ignore[no-any-return]


def _show(value: object) -> str:
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"<{value.dtype} {tuple(value.shape)}>"
    return value.__name__ if inspect.isfunction(value) else repr(value)


def _apply_signature(cls: type[Layer]) -> inspect.Signature:
    if "_signature" not in vars(cls):
        cls._signature = inspect.signature(cls.apply)  # type: ignore[attr-defined]
    signature: inspect.Signature = vars(cls)["_signature"]
    return signature


def _check_call(cls: type[Layer], count: int, keywords: tuple[str, ...]) -> None:
    try:
        _apply_signature(cls).bind(None, None, *[None] * count, **dict.fromkeys(keywords))
    except TypeError as error:
        takes = ", ".join(list(_apply_signature(cls).parameters)[2:])
        raise ArgumentError(
            f"{cls.__name__} takes ({takes}), and cannot be applied to {count} input(s)"
            f"{''.join(f' and {keyword}=' for keyword in keywords)}: {error}."
        ) from None
