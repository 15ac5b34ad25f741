"""The layers of a perceptron or an embedding model."""

from collections.abc import Iterator
from typing import Any

from oarlock import _checks
from oarlock._dtypes import Array, int64
from oarlock._kernels.operations.views import View
from oarlock._runtime import devices
from oarlock.autograd._apply import apply
from oarlock.autograd._primitive import (
    Emit,
    Kernels,
    Namespace,
    Operand,
    Primitive,
    Recipe,
    like,
    may_be_contiguous,
)
from oarlock.ir import DTypeLike, Shaped
from oarlock.nn._activations import relu
from oarlock.nn._create import AttrLike, create_parameter
from oarlock.nn._layer import Layer
from oarlock.ops._matmul import LINEAR
from oarlock.ops._operands import as_type, index_operand, pair
from oarlock.tensor import SparseRows, Tensor
from oarlock.tensor._convert import check_range
from oarlock.tensor._sparse import Gradient
from oarlock.tensor._types import TensorLike


class Linear(Layer):
    """A fully connected (dense) layer: ``x @ weight + bias``, over the last axis.

    ``weight`` has shape ``[in_features, out_features]``, the transpose of PyTorch's, and ``bias``
    has shape ``[out_features]``.

    Parameters
    ----------
    in_features : int
        The number of input features.
    out_features : int
        The number of output features.
    weight_attr : ParamAttr, optional
        The weight's name, initializer and training settings. A str stands for the name, and an
        ``Assign`` for the initializer. By default the weight is Xavier uniform.
    bias_attr : ParamAttr or bool, optional
        The bias's name, initializer and training settings; False leaves the bias out. By default it
        starts at zero.
    dtype : str or dtype, default "float32"
        The data type: float64, float32, float16 or bfloat16.
    place : str, default "cpu"
        The device: ``"cpu"``, ``"gpu"`` or ``"gpu:N"``.
    name : str, optional
        A label, which has no effect.

    Examples
    --------
    >>> import oarlock as ol
    >>> layer = ol.nn.Linear(2, 1, weight_attr=ol.nn.initializer.Assign([[1.0], [10.0]]))
    >>> layer([[1.0, 2.0], [3.0, 4.0]]).tolist()
    [[21.0], [43.0]]
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        weight_attr: AttrLike | None = None,
        bias_attr: AttrLike | bool | None = None,
        *,
        dtype: DTypeLike = "float32",
        place: str = "cpu",
        name: str | None = None,
    ) -> None:
        super().__init__(dtype=dtype)
        rows = _checks.integer("in_features", in_features, at_least=0)
        columns = _checks.integer("out_features", out_features, at_least=0)
        self.weight = create_parameter([rows, columns], dtype, attr=weight_attr, place=place)
        self.weight._outputs_last = True
        self.bias = None
        if bias_attr is not False:
            self.bias = create_parameter([columns], dtype, None, bias_attr, True, place=place)

    def forward(self, input: TensorLike) -> Tensor:
        """Run the forward pass; calling the layer calls this.

        Parameters
        ----------
        input : Tensor or array_like
            The input, of shape ``[..., in_features]``.

        Raises
        ------
        ValueError
            If the last axis does not have length ``in_features``.

        Examples
        --------
        >>> import oarlock as ol
        >>> ol.nn.Linear(3, 2).forward(ol.ones([5, 4, 3])).shape
        [5, 4, 2]
        """
        x, weight = pair(input, self.weight, ("input", "weight"))
        if self.bias is None:
            return apply(LINEAR, x, weight)
        return apply(LINEAR, x, weight, as_type(self.bias, weight._data.dtype))

    def __repr__(self) -> str:
        return f"Linear({self.weight.shape[0]}, {self.weight.shape[1]})"


def _look_up(
    xp: Namespace, table: Array, ids: Array, padding_idx: int | None, sparse: bool
) -> Array:
    ids = ids.astype(int64, copy=False)
    check_range("x", ids, len(table))
    vectors = table.take(ids, axis=0)
    if padding_idx is not None:
        vectors[ids == padding_idx] = 0
    return vectors


def _look_up_grad(
    xp: Namespace, g: Array, table: Array, ids: Array, padding_idx: int | None, sparse: bool
) -> Gradient:
    rows, values = ids.flatten(), g.reshape(ids.size, table.shape[1])
    if padding_idx is not None:
        rows, values = rows[rows != padding_idx], values[rows != padding_idx]
    if sparse:
        return SparseRows(rows, values.copy())  # g may also be the gradient of another tensor
    return SparseRows(rows, values).to_dense(len(table))


def _derivative(
    emit: Emit[Operand], i: int, g: Operand, result: Operand, *operands: Operand, **settings: object
) -> Operand:
    return emit(EMBEDDING_GRAD, g, *operands, **settings)


_SETTINGS = ("padding_idx", "sparse")


def _is_plain(table: Shaped, ids: Shaped, **_: object) -> bool:
    return ids.dtype == int64 and 0 not in table.shape


def _record_look_up(
    kernels: Kernels, table: View, ids: View, padding_idx: int | None, sparse: bool
) -> View:
    return kernels.take_rows(table, ids, wraps=False, padding=padding_idx)


def _record_grad(
    kernels: Kernels, g: View, table: View, ids: View, padding_idx: int | None, sparse: bool
) -> View:
    sums = kernels.add_rows(g, table, ids, wraps=False, padding=padding_idx)
    return kernels.cast(sums, table.dtype)


EMBEDDING_GRAD = Primitive(
    "embedding_grad",
    like(1),
    Recipe(
        _record_grad,
        lambda g, table, ids, padding_idx, sparse: _is_plain(table, ids) and not sparse,
        on_gpu=False,
    ),
    settings=_SETTINGS,
    forward=_look_up_grad,
    takes="stored",
)
EMBEDDING = Primitive(
    "embedding",
    lambda table, ids, **_: (ids.shape + table.shape[1:], table.dtype),
    Recipe(
        _record_look_up,
        lambda table, ids, **_: _is_plain(table, ids) and may_be_contiguous(table),
        on_gpu=False,
        validate=lambda table, ids, **_: check_range("x", ids, len(table)),
    ),
    _derivative,
    {0: (1,)},
    _SETTINGS,
    forward=_look_up,
    takes="stored",
)


class Embedding(Layer):
    """An embedding layer: a lookup table with a trainable vector for each integer id.

    Parameters
    ----------
    num_embeddings : int
        The vocabulary size: the number of rows in the table.
    embedding_dim : int
        The embedding dimension: the length of each vector.
    padding_idx : int, optional
        The padding id, whose vector is zero and gets no gradient. A negative one counts from the
        end. By default there is none.
    sparse : bool, default False
        True gives the weight a sparse gradient, as :class:`~oarlock.SparseRows`, whose size does
        not depend on the table's; False gives a dense one.
    weight_attr : ParamAttr, optional
        The weight's name, initializer and training settings. A str stands for the name, and an
        ``Assign`` for the initializer. By default the weight is Xavier uniform.
    dtype : str or dtype, default "float32"
        The data type: float64, float32, float16 or bfloat16.
    place : str, default "cpu"
        The device: ``"cpu"``, ``"gpu"`` or ``"gpu:N"``.
    name : str, optional
        A label, which has no effect.

    Raises
    ------
    ValueError
        If ``padding_idx`` is outside the table.

    Examples
    --------
    >>> import oarlock as ol
    >>> table = ol.nn.Embedding(1000, 2, sparse=True)
    >>> table([7, 500]).sum().backward()
    >>> table.weight.grad.rows.tolist(), table.weight.grad.values.tolist()
    ([7, 500], [[1.0, 1.0], [1.0, 1.0]])
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        sparse: bool = False,
        weight_attr: AttrLike | None = None,
        dtype: DTypeLike = "float32",
        place: str = "cpu",
        name: str | None = None,
    ) -> None:
        super().__init__(dtype=dtype)
        rows = _checks.integer("num_embeddings", num_embeddings, at_least=1)
        columns = _checks.integer("embedding_dim", embedding_dim, at_least=1)
        if padding_idx is not None:
            padding_idx = _checks.integer("padding_idx", padding_idx, at_least=-rows)
            if padding_idx >= rows:
                raise ValueError(f"padding_idx must be below {rows}, not {padding_idx}")
            padding_idx %= rows
        self._padding_idx = padding_idx
        self._sparse = _checks.flag("sparse", sparse)
        self.weight = create_parameter([rows, columns], dtype, attr=weight_attr, place=place)
        if padding_idx is not None:
            with devices.using(self.weight.place):
                self.weight._data[padding_idx] = 0

    def forward(self, x: TensorLike) -> Tensor:
        """Run the forward pass; calling the layer calls this.

        Parameters
        ----------
        x : Tensor or array_like
            The integer ids, in any shape. The result has one more axis, of length
            ``embedding_dim``.

        Raises
        ------
        TypeError
            If an id is not a whole number.
        ValueError
            If an id is negative, or is ``num_embeddings`` or more.

        Examples
        --------
        >>> import oarlock as ol
        >>> ol.nn.Embedding(9, 2, padding_idx=0).forward([[0]]).tolist()
        [[[0.0, 0.0]]]
        """
        ids = index_operand("x", x, self.weight)
        return apply(
            EMBEDDING, self.weight, ids, padding_idx=self._padding_idx, sparse=self._sparse
        )

    def __repr__(self) -> str:
        return f"Embedding({self.weight.shape[0]}, {self.weight.shape[1]})"


class ReLU(Layer):
    """A rectified linear unit (ReLU) activation layer; see :func:`~oarlock.nn.functional.relu`.

    Parameters
    ----------
    name : str, optional
        A label, which has no effect.

    Examples
    --------
    >>> import oarlock as ol
    >>> ol.nn.ReLU()([-1.0, 2.0]).tolist()
    [0.0, 2.0]
    """

    def __init__(self, *, name: str | None = None) -> None:
        super().__init__()

    def forward(self, x: TensorLike) -> Tensor:
        """Run the forward pass; calling the layer calls this.

        Parameters
        ----------
        x : Tensor or array_like
            The input.

        Examples
        --------
        >>> import oarlock as ol
        >>> ol.nn.ReLU().forward([-1.0, 2.0]).tolist()
        [0.0, 2.0]
        """
        return relu(x)


class Sequential(Layer):
    """A sequential container, which feeds each layer's output to the next.

    Index it by position, slice or name.

    Parameters
    ----------
    *layers : Layer or (str, Layer)
        The layers, in order. One without a name is named by its position.

    Raises
    ------
    TypeError
        If an argument is neither a Layer nor a ``(name, Layer)`` pair.
    ValueError
        If two layers have the same name.

    Examples
    --------
    >>> import oarlock as ol
    >>> model = ol.nn.Sequential(ol.nn.Linear(4, 8), ol.nn.ReLU(), ("head", ol.nn.Linear(8, 2)))
    >>> model(ol.ones([5, 4])).shape, model["head"].weight.name
    ([5, 2], 'head.weight')
    """

    def __init__(self, *layers: Layer | tuple[str, Layer]) -> None:
        super().__init__()
        named = [
            item if isinstance(item, tuple | list) else (str(position), item)
            for position, item in enumerate(layers)
        ]
        for item in named:
            if len(item) != 2 or not isinstance(item[0], str) or not isinstance(item[1], Layer):
                raise TypeError(
                    f"each argument must be a Layer or a (name, Layer) pair, not {item[-1:]!r}; "
                    "unpack a list of layers with *"
                )
        if len(dict(named)) < len(named):
            raise ValueError(f"the names must differ, but are {[name for name, _ in named]}")
        for name, layer in named:
            self.add_sublayer(name, layer)

    def _layers(self) -> dict[str, Layer]:
        return {name: layer for name, layer in vars(self).items() if isinstance(layer, Layer)}

    def forward(self, input: TensorLike) -> Any:
        """Run the forward pass; calling the layer calls this.

        Parameters
        ----------
        input : Tensor or array_like
            The input of the first layer.

        Examples
        --------
        >>> import oarlock as ol
        >>> ol.nn.Sequential(ol.nn.Linear(3, 2), ol.nn.Linear(2, 1)).forward(ol.ones([3])).shape
        [1]
        """
        for layer in vars(self).values():
            if isinstance(layer, Layer):
                input = layer(input)
        return input

    def __getitem__(self, key: int | slice | str) -> Any:
        if isinstance(key, str):
            return self._layers()[key]
        items = list(self._layers().items())
        return Sequential(*items[key]) if isinstance(key, slice) else items[key][1]

    def __iter__(self) -> Iterator[Layer]:
        return iter(self._layers().values())

    def __len__(self) -> int:
        return len(self._layers())
