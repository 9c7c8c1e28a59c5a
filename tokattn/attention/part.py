"""One part of a softmax layer: a function that a researcher wrote, its helpers, and its settings."""

import dataclasses
import importlib
import inspect
import pickle
import uuid
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self, SupportsIndex

import cloudpickle
import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import PyTree

from tokattn.errors import UserError, first_line, require_count
from tokattn.theory.config import ModelConfig

Function = Callable[..., Any]
BUILT_IN = ("tokattn.attention.variants.", "tokattn.attention.storage", "tokattn.families.")


@dataclasses.dataclass(frozen=True, eq=False)
class Functions:
    main: Function
    helpers: Mapping[str, Function]
    # Pickling copies a function, and the copy is not equal to it. This is what the two have in common.
    origin: uuid.UUID = dataclasses.field(default_factory=uuid.uuid4)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Functions):
            return NotImplemented
        return (self.main, self.helpers) == (other.main, other.helpers) or self.origin == other.origin

    def __hash__(self) -> int:
        return hash(self.main.__name__)

    def __reduce__(self) -> tuple[Any, ...]:
        # By name, a worker would import the functions afresh and miss any global that has changed since.
        return _unpickled_functions, (cloudpickle.dumps((self.main, self.helpers)), self.origin)


def _unpickled_functions(pickled: bytes, origin: uuid.UUID) -> Functions:
    main, helpers = pickle.loads(pickled)
    return Functions(main, helpers, origin)


@dataclasses.dataclass(frozen=True, repr=False)
class Part:
    """Making, comparing, printing or pickling a user's part runs none of its functions, which may hang."""

    functions: Functions
    arguments: tuple[tuple[str, Any], ...]

    kind: ClassVar[str]
    inputs: ClassVar[tuple[str, ...]]  # the main function's first arguments; the rest are settings
    counts: ClassVar[tuple[str, ...]] = ()  # settings that the engine reads too

    @classmethod
    def of(cls, function: Function, **helpers: Function | None) -> Self:
        given = {name: helper for name, helper in helpers.items() if helper is not None}
        parameters = list(inspect.signature(function).parameters.values())
        if sum(one.default is one.empty for one in parameters) < len(cls.inputs):
            raise UserError(f"attention {function.__name__} must take ({', '.join(cls.inputs)}, settings...)")
        names = tuple(one.name for one in parameters[: len(cls.inputs)])
        if names != cls.inputs and set(names) == set(cls.inputs):
            raise UserError(
                f"attention {function.__name__} must take ({', '.join(cls.inputs)}) in that order"
            )
        settings = parameters[len(cls.inputs) :]
        if "params" in given:
            settings = [setting for setting in settings if setting.name != "params"]
        if bare := [setting.name for setting in settings if setting.default is setting.empty]:
            raise UserError(
                f"attention {function.__name__} must give its setting {bare[0]!r} a default, "
                f"or have another decorator: it is read as a function of ({', '.join(cls.inputs)})"
            )
        return cls(Functions(function, given), tuple((one.name, one.default) for one in settings))

    def __post_init__(self) -> None:
        require_count(**{name: value for name, value in self.arguments if name in self.counts})

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(f'{key}={value!r}' for key, value in self.arguments)})"

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if self.is_built_in:
            return _built_in, (self.functions.main.__module__, self.functions.main.__name__, self.settings)
        return super().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # it is frozen

    @property
    def name(self) -> str:
        return self.functions.main.__name__.strip("<>").lower()

    @property
    def is_built_in(self) -> bool:
        return (self.functions.main.__module__ or "").startswith(BUILT_IN)

    @property
    def settings(self) -> dict[str, Any]:
        return dict(self.arguments)

    def configured(self, settings: Mapping[str, Any]) -> Self:
        """With those of these settings that it has."""
        arguments = tuple((name, settings.get(name, value)) for name, value in self.arguments)
        return dataclasses.replace(self, arguments=arguments)

    def require_setting(self, name: str) -> None:
        if name not in self.settings:
            raise UserError(f"attention {self.name} needs a setting named {name!r}, with a default")

    def has(self, helper: str) -> bool:
        return helper in self.functions.helpers

    def call(self, *inputs: Any, helper: str | None = None, **offered: Any) -> Any:
        """The function is given those settings and `offered` values that it names."""
        function = self.functions.helpers[helper] if helper else self.functions.main
        parameters = inspect.signature(function).parameters
        named = list(parameters)[len(inputs) :]
        takes_all = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
        keywords = {name: value for name, value in self.arguments if takes_all or name in named}
        keywords |= {name: value for name, value in offered.items() if name in named and name not in keywords}
        try:
            return function(*inputs, **keywords)
        except UserError:
            raise
        except (TypeError, ValueError, LookupError, AttributeError) as error:
            raise UserError(self.complaint(helper, error)) from error

    def complaint(self, helper: str | None, error: Exception) -> str:
        subject = f"the {helper} of attention {self.name}" if helper else f"attention {self.name}"
        is_branch = isinstance(error, jax.errors.TracerBoolConversionError)
        mend = " must work on arrays (write & | ~ and jnp.where, not and, or, if)" if is_branch else " failed"
        return f"{subject}{mend}: {type(error).__name__}: {first_line(error)}"

    def require_shape(self, result: Any, shape: tuple[int, ...], what: str) -> None:
        if getattr(result, "shape", None) != shape:
            found = list(result.shape) if hasattr(result, "shape") else type(result).__name__
            raise UserError(f"attention {self.name} must return {what}: {list(shape)} here, not {found}")

    def init_params(self, config: ModelConfig, rngs: nnx.Rngs, **offered: Any) -> PyTree:
        if not self.has("params"):
            return None
        params = self.call(config, helper="params", rngs=rngs, **offered)
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, config.dtype), params)

    def param_shapes(self, config: ModelConfig, **offered: Any) -> PyTree:
        if not self.has("params"):
            return None
        return jax.eval_shape(lambda: self.init_params(config, nnx.Rngs(0), **offered))


def _built_in(module: str, name: str, settings: dict[str, Any]) -> Part:
    found = getattr(importlib.import_module(module), name)
    return (found if isinstance(found, Part) else found.parts[0]).configured(settings)
