"""Replays a training step's sampling, forward pass and backward pass as one CUDA graph."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from neuralkg_sf.console import log_message

# Takes the step's example indices, and returns the loss and each parameter's gradient.
StepFunction = Callable[[Tensor], tuple[Tensor, list[Tensor | None]]]
_EAGER_STEPS = 2  # The first fills caches and compiles, and the second shows any synchronization.


class GraphedStep:
    """Runs `compute_step` eagerly at first, and then from a CUDA graph if it can be captured.

    The graph reads the parameters' memory and the generators' seeds at each replay, so results
    are those of eager steps. The returned tensors are overwritten by the next call.

    Args:
        compute_step: The step.
        generators: Those that it uses, beside the device's default one.
    """

    def __init__(self, compute_step: StepFunction, generators: list[torch.Generator]) -> None:
        self._compute_step = compute_step
        self._generators = generators
        self._stream = torch.cuda.Stream()
        self._call_count = 0
        self._can_capture = True
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, indices: Tensor) -> tuple[Tensor, list[Tensor | None]]:
        self._call_count += 1
        if self._call_count <= _EAGER_STEPS:
            return self._warm_up(indices)
        if self.graph is None and self._can_capture:
            self._capture(indices)
        if self.graph is None:
            return self._compute_step(indices)
        self._indices.copy_(indices)
        self.graph.replay()
        return self._outputs

    def _warm_up(self, indices: Tensor) -> tuple[Tensor, list[Tensor | None]]:
        """Run a real step on the capture stream, and note whether it synchronizes."""
        previous_mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.synchronize()
        with warnings.catch_warnings(record=True) as caught, torch.cuda.stream(self._stream):
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                outputs = self._compute_step(indices)
            finally:
                torch.cuda.set_sync_debug_mode(previous_mode)
        torch.cuda.synchronize()
        self._can_capture = not any("called a synchronizing" in str(w.message) for w in caught)
        return outputs

    def _capture(self, indices: Tensor) -> None:
        graph, self._indices = torch.cuda.CUDAGraph(), indices.clone()
        generators = [torch.cuda.default_generators[indices.device.index], *self._generators]
        states = [generator.clone_state() for generator in generators]
        try:
            for generator in self._generators:
                graph.register_generator_state(generator)
            # With thread_local, NCCL's watchdog thread cannot invalidate the capture.
            capture = torch.cuda.graph(
                graph, stream=self._stream, capture_error_mode="thread_local"
            )
            with torch.cuda.stream(self._stream), capture:
                self._outputs = self._compute_step(self._indices)
            self.graph = graph
        except RuntimeError as error:
            self._can_capture = False
            for generator, state in zip(generators, states, strict=True):
                generator.graphsafe_set_state(state)  # A failed capture leaves it in capture mode.
            reason = str(error).partition("\n")[0]
            log_message(f"Training without a CUDA graph, as its capture failed: {reason}")
