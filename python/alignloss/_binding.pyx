# cython: language_level=3
"""The C interface, call for call. An array is an address, so any framework's will do, or a buffer."""

import threading
from array import array as Array
from operator import index

from alignloss._system import call_in_each_forked_child

from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytes cimport PyBytes_AsString, PyBytes_FromStringAndSize
from libc.stdint cimport int32_t, int64_t, uintptr_t
from libc.stdlib cimport free, malloc
from libc.string cimport memset

cdef extern from "Python.h":
    # Declared without its exception, which then stays set until the core has returned.
    int run_signal_handlers "PyErr_CheckSignals"() noexcept
    unsigned long PyThread_get_thread_ident() nogil

cdef extern from "joiner/joiner.h" nogil:
    alignloss_status alignloss_joiner_scatter(
        const alignloss_problem*, const int64_t*, const alignloss_buffers*
    )

CTC, CTC_UNMERGED, RNNT = ALIGNLOSS_CTC, ALIGNLOSS_CTC_UNMERGED, ALIGNLOSS_RNNT
TDT, ARCS, MONOTONIC = ALIGNLOSS_TDT, ALIGNLOSS_ARCS, ALIGNLOSS_MONOTONIC
CLEAR = ALIGNLOSS_CLEAR
BLANK_LABELS_AFTER_A_BLANK = ALIGNLOSS_BLANK_LABELS_AFTER_A_BLANK
BLANK_LABELS_LIKE_OTHERS = ALIGNLOSS_BLANK_LABELS_LIKE_OTHERS
GATHER, LATTICE, SCATTER = ALIGNLOSS_GATHER, ALIGNLOSS_LATTICE, ALIGNLOSS_SCATTER
BACKENDS = {"native": ALIGNLOSS_NATIVE, "cudnn": ALIGNLOSS_CUDNN}
DTYPES = {
    "float32": ALIGNLOSS_FLOAT32,
    "float64": ALIGNLOSS_FLOAT64,
    "float16": ALIGNLOSS_FLOAT16,
    "bfloat16": ALIGNLOSS_BFLOAT16,
}


class Unavailable(RuntimeError):
    """A backend was not built, or this machine cannot run it."""


cdef int check(alignloss_status status, invalid=ValueError) except -1:
    if status == ALIGNLOSS_OK:
        return 0
    if status == ALIGNLOSS_INTERRUPTED:
        return -1  # With the signal handler's exception.
    message = alignloss_last_error().decode(errors="replace")
    if status == ALIGNLOSS_INVALID_ARGUMENT:
        raise invalid(message)
    raise (Unavailable if status == ALIGNLOSS_UNAVAILABLE else RuntimeError)(message)


cdef unsigned long main_thread = threading.main_thread().ident


def _become_main_thread():
    global main_thread
    main_thread = PyThread_get_thread_ident()


call_in_each_forked_child(_become_main_thread)


cdef int32_t signal_handler_raised(void* context) noexcept nogil:
    # Only the main thread runs handlers. Any other may outlive Python, and must not take its lock.
    if PyThread_get_thread_ident() != main_thread:
        return 0
    with gil:
        return run_signal_handlers() != 0


cdef void* locate(array) except? NULL:
    cdef Py_buffer view
    if isinstance(array, int):
        return <void*><uintptr_t>array
    PyObject_GetBuffer(array, &view, PyBUF_STRIDES)
    cdef void* address = view.buf
    PyBuffer_Release(&view)
    return address


cdef inline bytes new_memory(Py_ssize_t size):
    return PyBytes_FromStringAndSize(NULL, size)


cdef alignloss_strides as_strides(strides) except *:
    """From the strides of (N, T, C), (N, T, U + 1, C) or (rows, C), in elements."""
    return alignloss_strides(strides[0], strides[1], strides[-2])


cdef object set_option(alignloss_problem* problem, str name, value, error):
    """Returns what must outlive the problem."""
    cdef const alignloss_option* option = alignloss_find_option(name.encode())
    cdef const int32_t[::1] numbers
    if option == NULL:
        raise TypeError(f"there is no option {name!r}")
    cdef char* field = <char*>problem + option.offset
    try:
        if option.type == ALIGNLOSS_REAL:
            wanted = "a number"
            (<double*>field)[0] = value
        elif option.type == ALIGNLOSS_INTEGER:
            wanted = "a whole number"
            (<int64_t*>field)[0] = index(value)
        else:
            wanted = "a sequence of whole numbers within 32 bits"
            numbers = Array("i", map(index, value))
            if len(numbers):
                (<alignloss_list*>field)[0] = alignloss_list(&numbers[0], len(numbers))
            return numbers
    except (TypeError, OverflowError):
        raise error(f"{name} is {value!r}, but must be {wanted}") from None


cdef int64_t no_row = 0  # An empty array may have no address, and NULL would mean no map.


cdef class Problem:
    """An `alignloss_problem`. The caller keeps its arrays alive. Bad arguments raise `error`."""

    def __init__(
        self,
        *,
        int32_t kind,
        int32_t dtype,
        shape,
        scores,
        strides,
        tuple targets,
        tuple input_lengths,
        tuple target_lengths,
        int64_t max_target_length,
        flat_target_count=None,
        row_nodes=None,
        int64_t rows=0,
        int64_t chunk_start=0,
        int64_t chunk_frames=0,
        int32_t threads=0,
        int64_t lattice_bytes=0,
        bint cuda=False,
        bint integers_on_device=False,
        uintptr_t stream=0,
        error=ValueError,
        **options,
    ):
        self.start(error, threads)
        self.c.kind = kind
        self.c.dtype = dtype
        self.c.samples = shape[0]
        self.c.frames = shape[1]
        self.c.positions = shape[2] if len(shape) == 4 else 0
        self.c.classes = shape[-1]
        self.set_scores(scores, strides, row_nodes, rows)
        self.c.targets = self.as_integers(targets)
        self.c.flat_targets = flat_target_count is not None
        self.c.flat_target_count = flat_target_count or 0
        self.c.max_target_length = max_target_length
        self.c.input_lengths = self.as_integers(input_lengths)
        self.c.target_lengths = self.as_integers(target_lengths)
        self.c.integers_on_device = integers_on_device
        self.c.chunk_start = chunk_start
        self.c.chunk_frames = chunk_frames
        self.c.device = ALIGNLOSS_CUDA if cuda else ALIGNLOSS_CPU
        self.c.lattice_bytes = lattice_bytes
        self.c.stream = <void*>stream
        self.set_options(options)

    cdef int start(self, error, int32_t threads) except -1:
        self.kept_alive, self.error = [], error
        # Fixed now, so that another thread cannot change it between sizing and computing.
        self.c.threads = threads or alignloss_get_num_threads()
        self.c.should_stop = signal_handler_raised
        return 0

    cdef int set_options(self, dict options) except -1:
        for name, value in options.items():
            if name == "blank":
                try:
                    self.c.blank = index(value)
                except (TypeError, OverflowError):
                    message = f"blank is {value!r}, but must be the number of a class"
                    raise self.error(message) from None
            elif name == "from_logits":
                self.c.from_log_probs = not value
            elif name == "zero_infinity":
                self.c.zero_infinity = <bint>value
            elif name == "backend":
                try:
                    self.c.backend = BACKENDS.get(value, value)
                except TypeError:
                    message = f"backend is {value!r}, but must be 'native' or 'cudnn'"
                    raise self.error(message) from None
            elif value is not None:
                self.kept_alive.append(set_option(&self.c, name, value, self.error))
        return 0

    cdef alignloss_integers as_integers(self, tuple given) except *:
        """From (array, bytes per element, name). The array may be a list of integers."""
        cdef alignloss_integers integers
        if isinstance(given[0], list):
            integers = self.copy_of(given[0])
        else:
            integers.data, integers.is_int64 = locate(given[0]), given[1] == 8
        integers.name = <bytes?>given[2]
        self.kept_alive.append(given)
        return integers

    cdef alignloss_integers copy_of(self, list values) except *:
        memory = new_memory(len(values) * sizeof(int64_t))
        cdef int64_t* copy = <int64_t*>PyBytes_AsString(memory)
        cdef Py_ssize_t i
        for i in range(len(values)):
            copy[i] = values[i]
        self.kept_alive.append(memory)
        return alignloss_integers(copy, True, NULL)

    cdef int upload(self, list values, int64_t* destination) except -1:
        cdef const int64_t* copy = <const int64_t*>self.copy_of(values).data
        return check(alignloss_upload_integers(copy, len(values), destination, self.c.stream))

    cdef Problem copy(self):
        cdef Problem other = Problem.__new__(Problem)
        other.c, other.kept_alive, other.error = self.c, self.kept_alive, self.error
        return other

    cdef int set_scores(self, scores, strides, row_nodes, int64_t rows) except -1:
        self.c.scores = locate(scores)
        self.c.score_strides = as_strides(strides)
        if row_nodes is not None:
            self.c.row_nodes = <const int64_t*>locate(row_nodes) if rows else &no_row
            self.c.rows = rows
        return 0

    def with_scores(self, scores, strides, row_nodes=None, int64_t rows=0):
        cdef Problem other = self.copy()
        other.set_scores(scores, strides, row_nodes, rows)
        return other

    def set_stream(self, uintptr_t stream):
        self.c.stream = <void*>stream

    def validate(self):
        check(alignloss_validate(&self.c), self.error)

    cpdef object admit_blank_labels(self, warn, int64_t rule=ALIGNLOSS_BLANK_LABELS_LIKE_OTHERS):
        """If the host sees one, `warn` gets our objection to it."""
        self.c.allow_blank_labels = 0
        cdef bint objects = alignloss_validate(&self.c) != ALIGNLOSS_OK
        objection = alignloss_last_error().decode(errors="replace") if objects else None
        if objects or self.c.integers_on_device:  # Otherwise cuDNN can still take the batch.
            self.c.allow_blank_labels = rule
        if objects:
            self.validate()
            warn(objection)

    cpdef size_t saved_size(self) except? 0:
        cdef size_t size = 0
        check(alignloss_saved_size(&self.c, &size), self.error)
        return size

    def workspace_size(self, int32_t stages=0, uintptr_t saved=0):
        """For those stages with `saved` at that address, or with no stages for any call."""
        cdef size_t size = 0
        if stages:
            check(alignloss_pass_workspace_size(&self.c, stages, <const void*>saved, &size), self.error)
        else:
            check(alignloss_workspace_size(&self.c, &size), self.error)
        return size

    def choose_backend(self):
        cdef int32_t backend = 0
        cdef const char* reason = NULL
        check(alignloss_choose_backend(&self.c, &backend, &reason), self.error)
        return "cudnn" if backend == ALIGNLOSS_CUDNN else "native", reason.decode()

    def compute(
        self,
        int32_t stages,
        *,
        workspace=None,
        size_t workspace_bytes=0,
        loss=0,
        gradient=0,
        gradient_strides=(0, 0, 0),
        scale=0,
        saved=0,
        size_t saved_bytes=0,
        occupancy=0,
        label_frames=0,
        label_log_probs=0,
        score_rows=0,
    ):
        """On the host `workspace` may be left out. joiner.h explains a scatter's `score_rows`."""
        cdef const int64_t* rows = <const int64_t*>locate(score_rows)
        cdef alignloss_buffers buffers
        buffers.reduction, buffers.total = ALIGNLOSS_EACH, NULL
        buffers.loss = locate(loss)
        buffers.gradient = locate(gradient)
        buffers.gradient_strides = as_strides(gradient_strides)
        buffers.scale = locate(scale)
        buffers.occupancy = locate(occupancy)
        buffers.label_frames = <int64_t*>locate(label_frames)
        buffers.label_log_probs = locate(label_log_probs)
        buffers.saved = locate(saved)
        buffers.saved_bytes = saved_bytes
        if workspace is None:
            self.run_on_host(stages, &buffers, rows)
        else:
            buffers.workspace, buffers.workspace_bytes = locate(workspace), workspace_bytes
            self.run(stages, &buffers, rows)

    cdef int run_on_host(
        self, int32_t stages, alignloss_buffers* buffers, const int64_t* score_rows=NULL
    ) except -1:
        cdef size_t size = 0
        check(alignloss_pass_workspace_size(&self.c, stages, buffers.saved, &size), self.error)
        buffers.workspace, buffers.workspace_bytes = malloc(size), size
        if buffers.workspace == NULL:
            self.validate()
            raise MemoryError(f"alignloss needs {size / 2**20:,.0f} MiB of workspace for this batch")
        try:
            return self.run(stages, buffers, score_rows)
        finally:
            free(buffers.workspace)

    cdef int run(
        self, int32_t stages, const alignloss_buffers* buffers, const int64_t* score_rows=NULL
    ) except -1:
        cdef void* thread = release_gil()
        cdef alignloss_status status = (
            alignloss_joiner_scatter(&self.c, score_rows, buffers)
            if score_rows
            else alignloss_compute(&self.c, stages, buffers)
        )
        take_gil(thread)
        return check(status, self.error)

    def align_workspace_size(self):
        cdef size_t size = 0
        check(alignloss_align_workspace_size(&self.c, &size), self.error)
        return size

    def align(
        self,
        path,
        frame_log_probs,
        log_prob,
        workspace,
        *,
        size_t workspace_bytes,
    ):
        cdef alignloss_alignment alignment = alignloss_alignment(
            <int64_t*>locate(path),
            locate(frame_log_probs),
            locate(log_prob),
            locate(workspace),
            workspace_bytes,
        )
        cdef void* thread = release_gil()
        cdef alignloss_status status = alignloss_align(&self.c, &alignment)
        take_gil(thread)
        check(status, self.error)


cpdef object check_sizes(tuple shape, tuple target_shape, bint cuda=False, error=ValueError):
    """Refuses a problem past the limits, from its batch-major shape and before any copy is made."""
    cdef alignloss_problem c
    cdef size_t unused
    memset(&c, 0, sizeof(c))
    c.kind = ALIGNLOSS_RNNT if len(shape) == 4 else ALIGNLOSS_CTC
    c.device = ALIGNLOSS_CUDA if cuda else ALIGNLOSS_CPU
    c.samples, c.frames, c.positions, c.classes = shape[0], shape[1], shape[-2], shape[-1]
    if len(target_shape) == 2 or (target_shape and target_shape[0] > 2**30):
        c.max_target_length = target_shape[-1]
    check(alignloss_saved_size(&c, &unused), error)


def prepare_gpu(uintptr_t stream):
    """Raises `Unavailable` if our kernels cannot run on the current GPU."""
    cdef alignloss_problem c
    memset(&c, 0, sizeof(c))
    c.device, c.classes, c.stream = ALIGNLOSS_CUDA, 1, <void*>stream
    cdef void* thread = release_gil()
    cdef alignloss_status status = alignloss_prepare(&c)
    take_gil(thread)
    check(status)


def upload_integers(uintptr_t values, int64_t count, uintptr_t destination, uintptr_t stream):
    check(alignloss_upload_integers(<int64_t*>values, count, <int64_t*>destination, <void*>stream))


def set_num_threads(int32_t threads):
    check(alignloss_set_num_threads(threads))


def get_num_threads():
    return alignloss_get_num_threads()


def instruction_set():
    cdef const char* name = NULL
    check(alignloss_instruction_set(&name))
    return name.decode()


def version():
    return alignloss_version().decode()
