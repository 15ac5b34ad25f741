"""Steps on arrays whose caller keeps the state, with nothing of theirs held between calls."""

from collections.abc import Mapping, Sequence

from oarlock._dtypes import Array, DType
from oarlock._engine.descriptor import GRAD
from oarlock._engine.places import executor_for
from oarlock._engine.record import Record
from oarlock._runtime import devices, layout, overlap, signals


class SingleStep:
    """An executor of one record, whose descriptor is pointed at other arrays in each call.

    A call is given an array or None for each address of the descriptor, from the gradient on. All
    have the types of the record's, and one shape, which is not empty.
    """

    def __init__(self, record: Record, grad: DType) -> None:
        self._place = record.signature.place
        self._executor = executor_for([record], overlap.Extents(), lambda _, gradient: gradient)  # type: ignore[arg-type, return-value]
        self._binding = self._executor.bind_alone(devices.zeros((1,), grad, self._place))
        self._record = record

    def set_numbers(self, settings: Mapping[str, float], l2: float) -> None:
        """Use these settings of the rule, and this penalty, from now on."""
        binding = self._binding
        if settings != binding.update.settings or l2 != self._record.options.l2:
            binding.update.settings.update(settings)
            self._record.options.l2 = l2
            binding.write_numbers()

    def take_report(self) -> bool:
        """Say whether an element has been left alone since the last call, without waiting."""
        rejected = bool(self._executor.rejected)
        self._executor.rejected.clear()
        return rejected

    def try_dense(self, arrays: Sequence[Array | None], step: int, rate: float) -> bool:
        """Take a step, unless the arrays need `through_copies`."""
        binding = self._binding
        extents = []
        for position, array in enumerate(arrays):
            if array is not None:
                address = binding.addresses[position] = devices.address(array)
                if address % array.itemsize or not array.flags.c_contiguous:
                    return False
                extents.append((address, address + array.nbytes))
                binding.descriptor.length = array.size
        if not overlap.are_apart(extents):
            return False
        self._record.state.counter.fill(step - 1)
        self._executor.run_bound(binding, rate)
        return True

    def through_copies(self, arrays: Sequence[Array | None], step: int, rate: float) -> None:
        """Take a step on arrays of any layout, of which only the gradient may overlap another."""
        given = {at: array for at, array in enumerate(arrays) if array is not None}
        written = [array for at, array in given.items() if at != GRAD]
        # Rounding noise goes by logical position; otherwise memory order saves the copies.
        noisy = any(array.itemsize == 2 for array in written)
        order = (layout.logical_order if noisy else layout.memory_order)(written[0])
        dense = {at: layout.densely(array, order) for at, array in given.items()}
        if not overlap.are_apart(list(map(layout.extent, dense.values()))):
            dense[GRAD] = layout.dense_copy(dense[GRAD], order)
        views = [dense[at].transpose(order) if at in dense else None for at in range(len(arrays))]
        with devices.using(self._place), signals.deferred():
            self.try_dense(views, step, rate)
            for at, array in given.items():
                if at != GRAD and dense[at] is not array:
                    array[...] = dense[at]
