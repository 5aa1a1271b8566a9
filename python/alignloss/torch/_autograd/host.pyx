# cython: language_level=3
"""The fast routes' way through autograd, and both passes on plain CPU tensors in the usual forms.

Written in Python they would take longer than a small batch's work. Tensors are used through their
Python methods only, so one build serves every PyTorch. A call that is unusual in any way is
declined, and left to the code that has the conversions and the messages.
"""

import numpy

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.long cimport PyLong_AsLongLongAndOverflow
from libc.stdint cimport int32_t, int64_t, uintptr_t
from libc.string cimport memset

from alignloss._binding cimport *

# A `saved` up to this size is no tensor: making one costs more than offloading it could save.
cdef int64_t SMALL_BYTES = 16 << 10

cdef object torch, Tensor, Parameter, has_override, error, warn_of_blank_label
cdef dict dtypes
cdef tuple observers


def configure(torch_module, dtype_codes, observer_tests, error_type, blank_label_warning):
    global torch, Tensor, Parameter, has_override, dtypes, observers, error, warn_of_blank_label
    torch, Tensor, Parameter = torch_module, torch_module.Tensor, torch_module.nn.Parameter
    has_override = torch.overrides.has_torch_function_unary
    dtypes, observers = dtype_codes, observer_tests
    error, warn_of_blank_label = error_type, blank_label_warning


def are_plain(*values):
    """The one test for both fast routes: each tensor is just memory, and nothing observes it."""
    for is_observing in observers:
        if is_observing():
            return False
    for value in values:
        if not is_plain(value):
            return False
    return not has_override(values[0])  # For a plain tensor it only finds a function mode.


cdef bint is_plain(value) except -1:
    if type(value) is not Tensor and type(value) is not Parameter:
        return type(value) is tuple or type(value) is list or not isinstance(value, Tensor)
    try:  # Meta tensors give 0, as do autograd's symbolic zeros.
        return not value.is_neg() and (value.data_ptr() != 0 or not (value.numel() or value.is_meta))
    except RuntimeError:  # It has no storage.
        return False


def run(record, scores, tuple request):
    """`request` starts with a call of either fast route. `record` applies the next two functions."""
    if scores.requires_grad and torch.is_grad_enabled():
        return record(scores, request)
    return request[0].forward(scores, False)[0]


def forward(ctx, scores, tuple request):
    loss, kept = request[0].forward(scores, True)
    ctx.save_for_backward(*kept)
    ctx.request = request
    return loss


@cython.binding(True)
def backward(ctx, upstream):
    if torch.is_grad_enabled() or not are_plain(upstream):  # It is differentiated, batched or traced.
        return ctx.request[1].backward_by_operators(ctx, upstream)
    cdef tuple kept = ctx.saved_tensors
    call, scores = ctx.request[0], kept[0]
    if scores.shape != call.score_shape or scores.dtype is not call.score_type or not is_plain(scores):
        raise RuntimeError("the loss's scores changed their shape or type after its forward pass")
    return call.backward(upstream, kept[1], scores), None


def describe(int32_t kind, scores, tuple labels, reduction, bint mean_per_label, dict options):
    """The call on these plain values, or None."""
    targets = labels[0]
    if not (isinstance(scores, Tensor) and scores.is_cpu and type(targets) is Tensor and targets.is_cpu):
        return None
    score_type, score_shape = scores.dtype, scores.shape
    cdef tuple shape = <tuple>score_shape, strides = scores.stride()
    cdef tuple target_shape = <tuple>targets.shape
    cdef bint is_ctc = kind == ALIGNLOSS_CTC, is_flat = len(target_shape) == 1
    dtype, target_type = dtypes.get(score_type), targets.dtype
    cdef bint is_int64 = target_type is torch.int64
    if dtype is None or len(shape) != 4 - is_ctc or strides[-1] != 1:
        return None
    if is_ctc:
        shape = (shape[1], shape[0], shape[2])
    cdef int64_t samples = shape[0], target_bytes = targets.nbytes
    if samples + target_bytes > SMALL_BYTES:  # The core checks again, but after our copies.
        check_sizes(shape, target_shape, False, error)
    cdef list frames = as_lengths(labels[1], samples), counts = as_lengths(labels[2], samples)
    if frames is None or counts is None or not (is_int64 or target_type is torch.int32):
        return None
    if not samples or not (is_flat or (len(target_shape) == 2 and target_shape[0] == samples)):
        return None
    if reduction != "mean" and reduction != "sum" and reduction != "none":
        return None

    # A copy, as the backward pass reads it too. `clone` would take several times as long.
    if not targets.is_contiguous():
        targets = targets.contiguous()
    cdef bytes own_targets = PyBytes_FromStringAndSize(<char*>address(targets), target_bytes)
    cdef Problem problem = Problem.__new__(Problem)
    cdef alignloss_problem* c = &problem.c
    problem.start(error, torch.get_num_threads())
    c.kind, c.dtype, c.samples, c.frames, c.classes = kind, dtype, samples, shape[1], shape[-1]
    c.positions = 0 if is_ctc else shape[2]
    c.scores, c.score_strides = address(scores), batch_major(strides)
    c.targets = alignloss_integers(PyBytes_AS_STRING(own_targets), is_int64, NULL)
    c.input_lengths = problem.copy_of(frames)
    c.target_lengths = problem.copy_of(counts)
    if not is_ctc:
        c.input_lengths.name = "logit_lengths"
    c.max_target_length = target_shape[-1]
    if is_flat:
        c.flat_targets, c.flat_target_count = True, c.max_target_length
        c.max_target_length = min(max(max(counts), 0), c.flat_target_count)
    problem.set_options(options)
    if c.allow_blank_labels:
        problem.admit_blank_labels(warn_of_blank_label)

    cdef HostCall call = HostCall.__new__(HostCall)
    call.problem, call.score_type, call.score_shape = problem, score_type, score_shape
    call.own_labels = (own_targets, "i8" if is_int64 else "i4", target_shape, frames, counts)
    call.is_reduced, call.is_mean = reduction != "none", reduction == "mean"
    call.is_per_label = mean_per_label
    return call


@cython.final
cdef class HostCall:
    """It reduces the loss itself, by the rule of reduction.py, which saves autograd two nodes."""

    cdef readonly object score_type, score_shape
    cdef tuple own_labels
    cdef Problem problem
    cdef bint is_reduced, is_mean, is_per_label
    cdef bytes small_saved

    def labels(self):
        memory, dtype, shape, frames, counts = self.own_labels
        # NumPy makes it, as a transform or a mode would give a tensor with no memory to fill.
        return torch.from_numpy(numpy.frombuffer(memory, dtype).reshape(shape).copy()), frames, counts

    def forward(self, scores, bint for_gradient):
        """The loss, and for autograd to keep, the scores and `saved` if that is a tensor."""
        cdef alignloss_buffers buffers
        memset(&buffers, 0, sizeof(buffers))
        saved = None
        if for_gradient:
            size = self.problem.saved_size()
            if size <= <size_t>SMALL_BYTES:
                self.small_saved = new_memory(size)
            else:
                saved = scores.new_empty(size, dtype=torch.uint8)
            self.locate_saved(saved, &buffers)

        cdef int64_t n, samples = self.problem.c.samples
        cdef int32_t dtype = self.problem.c.dtype
        cdef bint is_wide = dtype == ALIGNLOSS_FLOAT64
        shape = () if self.is_reduced else samples
        if is_wide or dtype == ALIGNLOSS_FLOAT32:
            loss = scores.new_empty(shape)
        else:
            loss = scores.new_empty(shape, dtype=torch.float32)
        cdef void* result = address(loss)
        each = new_memory(samples * sizeof(double))
        buffers.loss = <void*>PyBytes_AS_STRING(each) if self.is_reduced else result
        self.problem.run_on_host(ALIGNLOSS_GATHER | ALIGNLOSS_LATTICE, &buffers)
        cdef double total = 0
        if self.is_reduced:
            for n in range(samples):
                total += read_real(buffers.loss, n, is_wide) * self.weight(n)
            write_real(result, 0, is_wide, total)
        return loss, (scores, saved)

    def backward(self, upstream, saved, scores):
        cdef tuple strides = scores.stride()
        if strides[-1] != 1:  # Saved-tensor hooks may have moved these two.
            scores = scores.contiguous()
            strides = scores.stride()
        saved = None if saved is None else saved.contiguous()
        cdef Problem problem = self.problem.copy()
        problem.c.scores, problem.c.score_strides = address(scores), batch_major(strides)
        gradient = torch.empty_like(scores)
        strides = gradient.stride()
        if strides[-1] != 1:
            gradient = scores.new_empty(scores.shape)
            strides = gradient.stride()

        cdef int64_t n, step = 0
        if not self.is_reduced and problem.c.samples > 1:
            step = upstream.stride()[0]
        cdef bint is_wide = problem.c.dtype == ALIGNLOSS_FLOAT64
        cdef const void* factors = address(upstream)
        each = new_memory(problem.c.samples * sizeof(double))
        cdef void* scale = PyBytes_AS_STRING(each)
        for n in range(problem.c.samples):
            write_real(scale, n, is_wide, read_real(factors, n * step, is_wide) * self.weight(n))

        cdef alignloss_buffers buffers
        memset(&buffers, 0, sizeof(buffers))
        self.locate_saved(saved, &buffers)
        buffers.gradient, buffers.scale = address(gradient), scale
        buffers.gradient_strides = batch_major(strides)
        problem.run_on_host(ALIGNLOSS_SCATTER, &buffers)
        return gradient

    cdef int locate_saved(self, saved, alignloss_buffers* buffers) except -1:
        if saved is None:
            buffers.saved, buffers.saved_bytes = PyBytes_AS_STRING(self.small_saved), len(self.small_saved)
        else:
            buffers.saved, buffers.saved_bytes = address(saved), saved.nbytes
        return 0

    @cython.cdivision(True)
    cdef double weight(self, int64_t n) noexcept:
        cdef int64_t labels = 1
        if self.is_per_label:
            labels = max((<const int64_t*>self.problem.c.target_lengths.data)[n], 1)
        return 1 / (<double>self.problem.c.samples * labels) if self.is_mean else 1


cdef list as_lengths(given, int64_t samples):
    """A list of their own, if they are `samples` integers of 64 bits on the host."""
    cdef int overflow = 0
    if type(given) is Tensor and given.is_cpu and given.numel() == samples:
        given = given.tolist()
    elif type(given) is tuple or type(given) is list:
        given = list(given)
    if type(given) is not list or len(given) != samples:
        return None
    for value in <list>given:
        if type(value) is not int:
            return None
        PyLong_AsLongLongAndOverflow(value, &overflow)
        if overflow:
            return None
    return given


cdef alignloss_strides batch_major(tuple strides) except *:
    """From those of (T, N, C) or (N, T, U + 1, C)."""
    if len(strides) == 3:
        return alignloss_strides(strides[1], strides[0], 0)
    return alignloss_strides(strides[0], strides[1], strides[2])


cdef inline void* address(tensor) except? NULL:
    return <void*><uintptr_t>tensor.data_ptr()


cdef inline bytes new_memory(Py_ssize_t size):
    return PyBytes_FromStringAndSize(NULL, size)


cdef inline double read_real(const void* array, int64_t i, bint is_wide) noexcept:
    return (<const double*>array)[i] if is_wide else (<const float*>array)[i]


cdef inline void write_real(void* array, int64_t i, bint is_wide, double value) noexcept:
    if is_wide:
        (<double*>array)[i] = value
    else:
        (<float*>array)[i] = value
