"""The tables that the executor walks.

A step's descriptor is the same at every size. A plan adds the sizes: its tensors, and how each step is split.
"""

from upfold.backends.cpu.codegen.records import Address, Number, Numbers, Record, Shared

NONE = -1
# The executor takes one tuple of arrays: the plan's header, the scratch, the arena, the inputs, the outputs.
HEADER, SCRATCH, ARENA, FIRST_INPUT = range(4)


class TensorEntry(Record):
    array = Number()  # which of the run's arrays holds it; NONE if `offset` is an address
    offset = Number()
    extent = Numbers(5)
    stride = Numbers(5)


class ViewDescriptor(Record):
    """How a task makes one view. The first is the step's output, and `parent` always names an earlier one."""

    tensor = Number()  # NONE for a local view that has no edges
    parent = Number()  # NONE for a whole tensor; otherwise the view is local and holds what the parent needs
    in_place = Number()  # NONE, or the channel of the parent's memory at which this view starts
    order = Numbers(5)
    item = Number()  # bytes in an element
    # See `Footprint`.
    divisor = Numbers(5)
    step = Numbers(5)
    before = Numbers(5)
    after = Numbers(5)
    shift = Numbers(5)
    table = Numbers(5)
    multiple = Numbers(5)  # of which the box's ends must be


class CallDescriptor(Record):
    function = Address()
    record = Address()
    scalars = Address()
    output = Number()
    first_input = Number()


class StepDescriptor(Record):
    views = Address()
    view_count = Number()
    calls = Address()
    call_count = Number()
    # Boxes start at multiples of `unit`, less `shift`.
    unit = Numbers(5)
    shift = Numbers(5)
    in_turn = Number()  # see `Cut`


class Launch(Record):
    """A run of one step's tasks."""

    descriptor = Address()
    first_task = Number()
    tasks = Number()
    units = Numbers(5)
    boxes = Numbers(5)


class Fault(Record):
    """A kernel that finds one writes it into its workspace, but for `call`, and returns 1."""

    call = Shared()  # the address of its `CallDescriptor`; 0 while there is no fault
    least = Number()
    size_of_axis = Number()
    index = Number()

    def copy_from(self, other: "Fault") -> None:
        self.least, self.size_of_axis, self.index = other.least, other.size_of_axis, other.index


class PlanHeader(Record):
    tensors = Address()
    launches = Address()
    launch_count = Number()
    pool = Address()
    threads = Number()
    scratch_bytes = Number()  # for each thread
