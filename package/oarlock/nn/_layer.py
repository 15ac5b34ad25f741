"""The base class of models."""

from collections.abc import Iterator, Mapping
from typing import Any, Self, TypeAlias, TypeVar

from oarlock import _checks
from oarlock._dtypes import Array
from oarlock._runtime import devices, signals
from oarlock.ir import DTypeLike
from oarlock.nn._create import AttrLike, create_parameter
from oarlock.nn.initializer import Assign
from oarlock.tensor import Parameter
from oarlock.tensor._convert import as_dtype
from oarlock.tensor._types import Integers

Sublayer = TypeVar("Sublayer", bound="Layer")


class _Path(str):
    """A name that a layer gave, and that grows as the layer is put inside others."""

    __slots__ = ()


def _takes_name(parameter: Parameter, path: str) -> bool:
    """Say whether ``path`` becomes the name; a parameter that is shared keeps its first one."""
    name = parameter.name
    return name is None or (type(name) is _Path and path.endswith(f".{name}"))


def _free_name(name: str) -> str:
    if hasattr(Layer, name):
        raise ValueError(f"the name {name!r} would hide Layer.{name}; choose another")
    return name


class Layer:
    """The base class of neural network layers and models, like PyTorch's ``Module``.

    Subclass it and define ``forward``. Parameters and sublayers are registered by assigning them to
    attributes, alone or in lists, tuples and dicts. A parameter that has no name is named by its
    path from the outermost layer, such as ``hidden.bias``.

    Parameters
    ----------
    name_scope : str, optional
        Accepted as in Paddle, and not used.
    dtype : str or dtype, default "float32"
        The float type of the parameters that ``create_parameter`` makes.

    Examples
    --------
    >>> import oarlock as ol
    >>> class Net(ol.nn.Layer):
    ...     def __init__(self):
    ...         super().__init__()
    ...         self.hidden = ol.nn.Linear(3, 2)
    ...
    ...     def forward(self, x):
    ...         return ol.tanh(self.hidden(x))
    >>> net = Net()
    >>> net(ol.zeros([1, 3])).tolist(), [p.name for p in net.parameters()]
    ([[0.0, 0.0]], ['hidden.weight', 'hidden.bias'])
    """

    training = True
    _unlisted = ("set_dict",)
    _dtype: DTypeLike = "float32"

    def __init__(self, name_scope: str | None = None, dtype: DTypeLike = "float32") -> None:
        self._dtype = as_dtype(dtype, floating=True)

    def __call__(self, *inputs: object, **options: object) -> Any:
        return self.forward(*inputs, **options)

    def forward(self, *inputs: Any, **options: Any) -> Any:
        """Run the forward pass; calling the layer calls this.

        Parameters
        ----------
        *inputs : object
            The positional arguments of the call.
        **options : object
            The keyword arguments of the call.

        Raises
        ------
        NotImplementedError
            If the subclass does not define it.

        Examples
        --------
        >>> import oarlock as ol
        >>> ol.nn.ReLU().forward([-1.0, 2.0]).tolist()
        [0.0, 2.0]
        """
        raise NotImplementedError(f"{type(self).__name__} must define forward()")

    def __setattr__(self, name: str, value: object) -> None:
        if isinstance(vars(self).get(name), Parameter) and not isinstance(value, Parameter | None):
            raise TypeError(
                f"{name} is a Parameter and would no longer be trained; use {name}.set_value(...)"
            )
        for path, member in _members(name, value, {id(self)}):
            if isinstance(member, Parameter) and _takes_name(member, path):
                member.name = _Path(path)
        super().__setattr__(name, value)

    def create_parameter(
        self,
        shape: Integers,
        attr: AttrLike | None = None,
        dtype: DTypeLike | None = None,
        is_bias: bool = False,
        default_initializer: Assign | None = None,
    ) -> Parameter:
        """Create a parameter, as :func:`~oarlock.create_parameter` does.

        Assign it to an attribute to register it.

        Parameters
        ----------
        shape : sequence of int
            The length of each axis.
        attr : ParamAttr, optional
            The parameter's name, initializer and training settings. A str stands for the name, and
            an ``Assign`` for the initializer.
        dtype : str or dtype, optional
            The data type: float64, float32, float16 or bfloat16. By default, the layer's.
        is_bias : bool, default False
            Without an initializer, True starts from zeros and False from Xavier uniform values.
        default_initializer : Assign, optional
            The initializer, unless ``attr`` gives one.

        Examples
        --------
        >>> import oarlock as ol
        >>> layer = ol.nn.Layer()
        >>> layer.shift = layer.create_parameter([2], is_bias=True)
        >>> layer.shift.name, layer.shift.tolist()
        ('shift', [0.0, 0.0])
        """
        dtype = self._dtype if dtype is None else dtype
        return create_parameter(shape, dtype, None, attr, is_bias, default_initializer)

    def add_parameter(self, name: str, parameter: Parameter) -> Parameter:
        """Register a parameter as an attribute, and return it.

        Parameters
        ----------
        name : str
            The name of the attribute.
        parameter : Parameter
            The parameter to register.

        Raises
        ------
        TypeError
            If ``parameter`` is neither a Parameter nor None.

        Examples
        --------
        >>> import oarlock as ol
        >>> ol.nn.Layer().add_parameter("scale", ol.Parameter([1.0])).name
        'scale'
        """
        if not isinstance(parameter, Parameter | None):
            raise TypeError(f"parameter must be a Parameter, not {type(parameter).__name__}")
        setattr(self, _free_name(name), parameter)
        return parameter

    def add_sublayer(self, name: str, sublayer: Sublayer) -> Sublayer:
        """Register a sublayer as an attribute, and return it.

        Parameters
        ----------
        name : str
            The name of the attribute.
        sublayer : Layer
            The layer to register.

        Raises
        ------
        TypeError
            If ``sublayer`` is not a Layer.

        Examples
        --------
        >>> import oarlock as ol
        >>> ol.nn.Layer().add_sublayer("head", ol.nn.Linear(3, 2)).bias.name
        'head.bias'
        """
        if not isinstance(sublayer, Layer):
            raise TypeError(f"sublayer must be a Layer, not {sublayer!r}")
        setattr(self, _free_name(name), sublayer)
        return sublayer

    def named_parameters(
        self, prefix: str = "", include_sublayers: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """Iterate over ``(path, parameter)`` pairs; a shared parameter appears once.

        Parameters
        ----------
        prefix : str, default ""
            A prefix for every path, joined to it by a dot.
        include_sublayers : bool, default True
            True includes the parameters of sublayers, at any depth; False gives only this layer's
            own.

        Examples
        --------
        >>> import oarlock as ol
        >>> [name for name, _ in ol.nn.Sequential(ol.nn.Linear(3, 2)).named_parameters()]
        ['0.weight', '0.bias']
        """
        deep = _checks.flag("include_sublayers", include_sublayers)
        members = _within(self, f"{prefix}." if prefix else "", {id(self)}, deep)
        return ((path, member) for path, member in members if isinstance(member, Parameter))

    def parameters(self, include_sublayers: bool = True) -> list[Parameter]:
        """List the parameters, as an optimizer takes them; a shared one appears once.

        Parameters
        ----------
        include_sublayers : bool, default True
            True includes the parameters of sublayers, at any depth; False gives only this layer's
            own.

        Examples
        --------
        >>> import oarlock as ol
        >>> [p.shape for p in ol.nn.Linear(3, 2).parameters()]
        [[3, 2], [2]]
        """
        return [parameter for _, parameter in self.named_parameters("", include_sublayers)]

    def sublayers(self, include_self: bool = False) -> list["Layer"]:
        """List the sublayers, at any depth.

        Parameters
        ----------
        include_self : bool, default False
            True starts the list with this layer.

        Examples
        --------
        >>> import oarlock as ol
        >>> ol.nn.Sequential(ol.nn.Linear(3, 2), ol.nn.ReLU()).sublayers()
        [Linear(3, 2), ReLU()]
        """
        inside = [
            member for _, member in _within(self, "", {id(self)}) if isinstance(member, Layer)
        ]
        return [self, *inside] if _checks.flag("include_self", include_self) else inside

    def train(self) -> Self:
        """Switch to training mode, and return this layer.

        It sets ``training`` to True here and in every sublayer.

        Examples
        --------
        >>> import oarlock as ol
        >>> ol.nn.ReLU().eval().train().training
        True
        """
        for layer in self.sublayers(include_self=True):
            layer.training = True
        return self

    def eval(self) -> Self:
        """Switch to evaluation (inference) mode, and return this layer.

        It sets ``training`` to False here and in every sublayer. Gradients are still computed;
        :class:`~oarlock.no_grad` turns them off.

        Examples
        --------
        >>> import oarlock as ol
        >>> ol.nn.Sequential(ol.nn.ReLU()).eval()[0].training
        False
        """
        for layer in self.sublayers(include_self=True):
            layer.training = False
        return self

    def clear_gradients(self, set_to_zero: bool = False) -> None:
        """Clear the gradient of every parameter.

        Parameters
        ----------
        set_to_zero : bool, default False
            False sets the gradient to None; True fills an existing gradient with zeros.

        Examples
        --------
        >>> import oarlock as ol
        >>> layer = ol.nn.Linear(3, 2)
        >>> layer(ol.ones([1, 3])).backward()
        >>> layer.clear_gradients()
        >>> print(layer.bias.grad)
        None
        """
        for parameter in self.parameters():
            parameter.clear_grad(set_to_zero)

    def to(self, device: str | None = None, dtype: DTypeLike | None = None) -> Self:
        """Move every parameter to a device or cast it to a dtype, and return this layer.

        Do this before making an optimizer for the parameters.

        Parameters
        ----------
        device : str, optional
            The device: ``"cpu"``, ``"gpu"`` or ``"gpu:N"``. By default, where the data already is.
        dtype : str or dtype, optional
            The data type: float64, float32, float16 or bfloat16. By default each parameter keeps
            its own.

        Raises
        ------
        TypeError
            If ``dtype`` is not a float type.

        Examples
        --------
        >>> import oarlock as ol
        >>> ol.nn.Linear(3, 2).to("gpu", "bfloat16").bias
        Parameter([0., 0.], dtype=bfloat16, place=gpu:0, stop_gradient=False)
        """
        place = None if device is None else devices.resolve(device)
        dtype = None if dtype is None else as_dtype(dtype, floating=True)
        for parameter in self.parameters():
            parameter._relocate(
                place or parameter.place, parameter.dtype if dtype is None else dtype
            )
        if dtype is not None:
            for layer in self.sublayers(include_self=True):
                layer._dtype = dtype
        return self

    def state_dict(self) -> dict[str, Array]:
        """Return the state dict for a checkpoint: a NumPy copy of each parameter, by path.

        Examples
        --------
        >>> import oarlock as ol
        >>> {path: array.shape for path, array in ol.nn.Linear(3, 2).state_dict().items()}
        {'weight': (3, 2), 'bias': (2,)}
        """
        return {path: parameter.numpy() for path, parameter in self.named_parameters()}

    def set_state_dict(
        self, state_dict: Mapping[str, object], *, strict: bool = True
    ) -> tuple[list[str], list[str]]:
        """Load a state dict into the parameters, in place.

        Parameters
        ----------
        state_dict : dict
            What ``state_dict()`` returned.
        strict : bool, default True
            True requires exactly the layer's keys; False loads those that match and returns the
            rest.

        Returns
        -------
        tuple of list
            The missing keys and the unexpected keys.

        Raises
        ------
        ValueError
            If the keys or a shape do not match. Nothing is changed.

        Examples
        --------
        >>> import oarlock as ol
        >>> layer = ol.nn.Linear(1, 1)
        >>> layer.set_state_dict({"weight": [[2.0]], "bias": [1.0]})
        ([], [])
        >>> layer([[3.0]]).tolist()
        [[7.0]]
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"state_dict must be a dict, not {type(state_dict).__name__}")
        parameters = dict(self.named_parameters())
        missing = [path for path in parameters if path not in state_dict]
        unexpected = [path for path in state_dict if path not in parameters]
        if _checks.flag("strict", strict) and (missing or unexpected):
            raise ValueError(
                f"state_dict does not fit this layer: missing {missing}, unexpected {unexpected}; "
                "pass strict=False to load the rest"
            )
        # Copied first, since the values may be these very parameters under other keys.
        loaded = [
            (parameter, devices.copy(parameter._fit(f"state_dict[{path!r}]", state_dict[path])))
            for path, parameter in parameters.items()
            if path in state_dict
        ]
        with signals.deferred():
            for parameter, array in loaded:
                parameter._write(..., array)
        return missing, unexpected

    set_dict = set_state_dict

    def __repr__(self) -> str:
        layers = [f"{name}={x!r}" for name, x in vars(self).items() if isinstance(x, Layer)]
        return f"{type(self).__name__}({', '.join(layers)})"


_Members: TypeAlias = Iterator[tuple[str, Parameter | Layer]]


def _within(layer: Layer, prefix: str, seen: set[int], deep: bool = True) -> _Members:
    """Yield ``(path, member)`` for a layer's own parameters, then for the rest that it holds."""
    attributes = sorted(vars(layer).items(), key=lambda item: not isinstance(item[1], Parameter))
    for name, value in attributes:
        yield from _members(prefix + name, value, seen, deep)


def _members(path: str, value: object, seen: set[int], deep: bool = True) -> _Members:
    """Yield the parameters and layers of one attribute, which may be a list or dict of them."""
    if not isinstance(value, Parameter | Layer | list | tuple | dict) or id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, Parameter | Layer):
        yield path, value
        if deep and isinstance(value, Layer):
            yield from _within(value, f"{path}.", seen)
    else:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _members(f"{path}.{key}", item, seen, deep)
