# cython: language_level=3
"""The fast routes' way through autograd, and both passes on plain tensors in the usual forms.

Written in Python they would take longer than a small batch's work. Tensors are used through their
Python methods only, so one build serves every PyTorch. A call that is unusual in any way is
declined, and left to the code that has the conversions and the messages.
"""

import numpy

cimport cython
from cpython.bytes cimport PyBytes_AsString, PyBytes_FromStringAndSize
from cpython.long cimport PyLong_AsLongLongAndOverflow
from libc.stdint cimport int32_t, int64_t, uintptr_t
from libc.string cimport memset

from alignloss._binding cimport *

# A `saved` up to this size is no tensor: making one costs more than offloading it could save.
cdef int64_t SMALL_BYTES = 16 << 10

cdef object torch, Tensor, Parameter, has_override, error, warn_of_blank_label, gpus
cdef dict dtypes
cdef tuple observers


def configure(torch_module, dtype_codes, observer_tests, error_type, blank_label_warning, gpu_module):
    global torch, Tensor, Parameter, has_override, dtypes, observers, error, warn_of_blank_label, gpus
    gpus = gpu_module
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
    if not (isinstance(scores, Tensor) and type(targets) is Tensor):
        return None
    cdef bint on_gpu = not scores.is_cpu
    if on_gpu and not (scores.is_cuda and scores.get_device() == gpus.current_gpu()):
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
    cdef int64_t samples = shape[0]
    if samples + targets.nbytes > SMALL_BYTES:  # The core checks again, but after our copies.
        check_sizes(shape, target_shape, on_gpu, error)
    if not (is_int64 or target_type is torch.int32):
        return None
    if not samples or not (is_flat or (len(target_shape) == 2 and target_shape[0] == samples)):
        return None
    if reduction != "mean" and reduction != "sum" and reduction != "none":
        return None

    cdef CompiledCall call = CompiledCall.__new__(CompiledCall)
    cdef Problem problem = Problem.__new__(Problem)
    cdef alignloss_problem* c = &problem.c
    call.problem, call.score_type, call.score_shape = problem, score_type, score_shape
    problem.start(error, torch.get_num_threads())
    c.kind, c.dtype, c.samples, c.frames, c.classes = kind, dtype, samples, shape[1], shape[-1]
    c.positions = 0 if is_ctc else shape[2]
    c.scores, c.score_strides = address(scores), batch_major(strides)
    c.targets.is_int64, c.max_target_length = is_int64, target_shape[-1]
    if is_flat:
        c.flat_targets, c.flat_target_count = True, c.max_target_length
    if on_gpu:
        gpus.refuse_capture_of(labels)
        c.device, c.stream = ALIGNLOSS_CUDA, <void*><uintptr_t>gpus.stream(scores)
    if targets.is_cpu:
        if not call.copy_labels(labels):
            return None
    elif not (on_gpu and call.point_at_labels(labels, scores)):
        return None
    if not is_ctc:
        c.input_lengths.name = "logit_lengths"
    problem.set_options(options)
    if c.allow_blank_labels:
        problem.admit_blank_labels(warn_of_blank_label)
    if reduction == "mean":
        call.reduction = ALIGNLOSS_MEAN_PER_LABEL if mean_per_label else ALIGNLOSS_MEAN
    elif reduction == "sum":
        call.reduction = ALIGNLOSS_SUM
    return call


@cython.final
cdef class CompiledCall:
    """The core reduces the loss, by the rule of reduction.py, which saves autograd its nodes."""

    cdef readonly object score_type, score_shape
    cdef tuple host_labels, gpu_labels
    cdef Problem problem
    cdef int64_t reduction
    cdef bytes small_saved

    cdef bint copy_labels(self, tuple labels) except -1:
        """The backward pass reads them too. `clone` would take several times as long."""
        cdef alignloss_problem* c = &self.problem.c
        cdef list frames = as_lengths(labels[1], c.samples), counts = as_lengths(labels[2], c.samples)
        if frames is None or counts is None:
            return False
        targets = labels[0] if labels[0].is_contiguous() else labels[0].contiguous()
        cdef bytes own_targets = PyBytes_FromStringAndSize(<char*>address(targets), targets.nbytes)
        c.targets.data = PyBytes_AsString(own_targets)
        c.input_lengths, c.target_lengths = self.problem.copy_of(frames), self.problem.copy_of(counts)
        if c.flat_targets:
            c.max_target_length = min(max(max(counts), 0), c.flat_target_count)
        self.host_labels = (own_targets, targets.shape, frames, counts)
        return True

    cdef bint point_at_labels(self, tuple labels, scores) except -1:
        """For targets on the scores' GPU, with both lengths there too or both on the host."""
        cdef alignloss_problem* c = &self.problem.c
        gpu = scores.get_device()
        targets, frames, counts = labels
        if not is_array_on(gpu, targets):
            return False
        if is_array_on(gpu, frames) and is_array_on(gpu, counts):
            if frames.shape != (c.samples,) or counts.shape != (c.samples,):
                return False
            c.input_lengths = alignloss_integers(address(frames), frames.dtype is torch.int64, NULL)
            c.target_lengths = alignloss_integers(address(counts), counts.dtype is torch.int64, NULL)
        else:
            frames, counts = as_lengths(frames, c.samples), as_lengths(counts, c.samples)
            if frames is None or counts is None:
                return False
            both = torch.empty(2 * c.samples, dtype=torch.int64, device=scores.device)
            self.problem.kept_alive.append(both)
            c.input_lengths = alignloss_integers(address(both), True, NULL)
            c.target_lengths = alignloss_integers(<int64_t*>c.input_lengths.data + c.samples, True, NULL)
            self.problem.upload(frames + counts, <int64_t*>c.input_lengths.data)
            if c.flat_targets:
                c.max_target_length = min(max(max(counts), 0), c.flat_target_count)
        c.targets.data, c.integers_on_device = address(targets), True
        self.gpu_labels = (targets, frames, counts)
        return True

    def labels(self):
        if self.gpu_labels:
            return self.gpu_labels
        memory, shape, frames, counts = self.host_labels
        # NumPy makes it, as a transform or a mode would give a tensor with no memory to fill.
        targets = numpy.frombuffer(memory, "i8" if self.problem.c.targets.is_int64 else "i4")
        return torch.from_numpy(targets.reshape(shape).copy()), frames, counts

    def forward(self, scores, bint for_gradient):
        """The loss, and for autograd to keep, the scores, `saved` and the labels on a GPU."""
        cdef alignloss_buffers buffers
        memset(&buffers, 0, sizeof(buffers))
        cdef bint on_gpu = self.problem.c.device == ALIGNLOSS_CUDA
        saved = None
        if for_gradient:
            size = self.problem.saved_size()
            if size <= <size_t>SMALL_BYTES and not on_gpu:
                self.small_saved = new_memory(size)
            else:
                saved = scores.new_empty(size, dtype=torch.uint8)
            self.locate_saved(saved, &buffers)

        cdef int64_t samples = self.problem.c.samples
        shape = () if self.reduction else samples
        if self.problem.c.dtype == ALIGNLOSS_FLOAT64 or self.problem.c.dtype == ALIGNLOSS_FLOAT32:
            loss = scores.new_empty(shape)
        else:
            loss = scores.new_empty(shape, dtype=torch.float32)
        buffers.reduction = self.reduction
        buffers.total = buffers.loss = address(loss)
        cdef int32_t stages = ALIGNLOSS_GATHER | ALIGNLOSS_LATTICE
        cdef size_t each_bytes = samples * sizeof(double)
        if on_gpu:  # One allocation holds each sample's loss, and then the workspace.
            buffers.workspace_bytes = self.problem.workspace_size(stages, <uintptr_t>buffers.saved)
            each = scores.new_empty(each_bytes + buffers.workspace_bytes, dtype=torch.uint8)
            buffers.workspace = <char*>address(each) + each_bytes
            if self.reduction:
                buffers.loss = <char*>buffers.workspace - each_bytes
            self.problem.run(stages, &buffers)
            return loss, (scores, saved, *[x for x in self.gpu_labels or () if type(x) is Tensor])
        if self.reduction:
            each = new_memory(each_bytes)
            buffers.loss = PyBytes_AsString(each)
        self.problem.run_on_host(stages, &buffers)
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
        if not self.reduction:
            upstream = upstream.contiguous()

        cdef alignloss_buffers buffers
        memset(&buffers, 0, sizeof(buffers))
        self.locate_saved(saved, &buffers)
        buffers.gradient, buffers.gradient_strides = address(gradient), batch_major(strides)
        buffers.reduction, buffers.scale = self.reduction, address(upstream)
        if problem.c.device == ALIGNLOSS_CPU:
            problem.run_on_host(ALIGNLOSS_SCATTER, &buffers)
            return gradient
        # Autograd has made the scores' GPU the current one.
        problem.c.stream = <void*><uintptr_t>gpus.stream(scores)
        buffers.workspace_bytes = problem.workspace_size(ALIGNLOSS_SCATTER, <uintptr_t>buffers.saved)
        workspace = scores.new_empty(buffers.workspace_bytes, dtype=torch.uint8)
        buffers.workspace = address(workspace)
        problem.run(ALIGNLOSS_SCATTER, &buffers)
        return gradient

    cdef int locate_saved(self, saved, alignloss_buffers* buffers) except -1:
        if saved is None:
            buffers.saved, buffers.saved_bytes = PyBytes_AsString(self.small_saved), len(self.small_saved)
        else:
            buffers.saved, buffers.saved_bytes = address(saved), saved.nbytes
        return 0


cdef bint is_array_on(gpu, values) except -1:
    if type(values) is not Tensor or not values.is_cuda or values.get_device() != gpu:
        return False
    return (values.dtype is torch.int64 or values.dtype is torch.int32) and values.is_contiguous()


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
