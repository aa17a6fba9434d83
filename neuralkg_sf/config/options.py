"""The option sections that all models share, and `Config`, which holds a run's sections."""

import codecs
import dataclasses
from datetime import timedelta
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_serializer, field_validator, model_validator

from neuralkg_sf.config.sections import (
    ENTITY_EMBEDDINGS,
    LINK_PREDICTION,
    NODE_CLASSIFICATION,
    NonNegativeFloat,
    PositiveInt,
    Section,
    Seed,
    option,
)

Method = Literal["sf", "base", "dense", "fa", "ordered"]
GateMode = Literal["learned", "threshold", "open", "closed", "random"]
QUALITY_GATES = ("learned", "threshold")  # The other modes are controls, and ignore the quality.
LossName = Literal["bce", "adversarial", "sampled_softmax", "all_bce", "all_softmax"]
MessageGraph = Literal["all", "without_batch", "without_pairs", "half_batch"]
Backend = Literal["auto", "torch", "triton"]
DEFAULT_MODEL = "NBFNet"
ALL_DEVICES = -1
CSV_OPTIONS = ("delimiter", "header", "columns", "encoding")


class DataOptions(Section):
    """Which graph to read, and how to split it."""

    dataset_name: str | None = option("demo", "A known dataset, which is downloaded once.")
    data_path: str | None = option(
        None, "Your own graph: a file of triples, or a directory of tables."
    )
    delimiter: Literal["tab", "comma", "semicolon", "pipe", "space"] | None = option(
        None,
        "The column separator of a text file; detected by default.",
        aliases={
            "\t": "tab",
            "\\t": "tab",
            ",": "comma",
            ";": "semicolon",
            "|": "pipe",
            " ": "space",
        },
    )
    header: bool | None = option(None, "Whether the first row is a header; detected by default.")
    columns: Annotated[list[str], Field(min_length=3, max_length=3)] | None = option(
        None, "The head, relation and tail columns, by name or by position from 1.", LINK_PREDICTION
    )
    encoding: str | None = option(None, "A text file's encoding, if not Unicode, such as cp1252.")
    holdout: Annotated[float, Field(gt=0, lt=0.5)] | None = option(
        None,
        "Fraction of the data for each of validation and test, where no file gives them; by "
        "default 0.1 of the triples or 0.2 of the labels, up to 5,000.",
    )
    split_seed: Seed = option(0, "Random seed of that split, independent of seed.")
    split_index: Annotated[int, Field(ge=0, le=9)] = option(
        0, "Which of a known dataset's ten splits to use.", NODE_CLASSIFICATION
    )
    features: Literal["as_given", "row_normalised", "standardised", "identity"] | None = option(
        None,
        "Feature scaling; by default row_normalised for a known dataset, else standardised.",
        NODE_CLASSIFICATION,
    )
    edge_direction: Literal["as_given", "reversed", "both"] | None = option(
        None,
        "Direction of messages; by default as_given for a known dataset, else both.",
        NODE_CLASSIFICATION,
    )

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, value: str | None) -> str | None:
        try:
            return value and codecs.lookup(value).name
        except LookupError as error:
            raise ValueError("expected an encoding that Python knows, such as cp1251") from error

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if self.dataset_name is None and self.data_path is None:
            raise ValueError("set dataset_name or data_path")
        return self


class ModelOptions(Section):
    """The options of every model. A model class adds its own in a subclass."""

    num_layers: PositiveInt = option(6, "Number of message-passing layers.")
    emb_dim: PositiveInt = option(32, "Width of the input embeddings and of the layers.")
    method: Method = option("sf", "The self filter, the plain model, or a baseline for deep GNNs.")
    gate: GateMode = option(
        "learned", "The paper's gate, one with a learned threshold, or a control."
    )
    hard_gate: bool = option(False, "In evaluation, threshold the gate's probability at 0.5.")
    quality_gradient: bool = option(False, "Backpropagate through the quality.")

    @property
    def width(self) -> int:
        """The width of the layers' output."""
        return self.emb_dim

    @property
    def gate_mode(self) -> GateMode:
        """The effective gate: every method but `sf` keeps all gates open."""
        return self.gate if self.method == "sf" else "open"


class LossOptions(Section):
    """The link-prediction loss, its negatives, and the message graph of a training step."""

    loss_name: LossName = option("adversarial", "The loss function.", LINK_PREDICTION)
    num_neg: PositiveInt = option(32, "Negatives per query in a sampled loss.", LINK_PREDICTION)
    two_sided: bool = option(
        False, "Sample twice num_neg: as many as for a head and a tail.", LINK_PREDICTION
    )
    shared_negatives: bool = option(
        False, "The queries of a batch share one sample of negatives.", LINK_PREDICTION
    )
    negative_draws: PositiveInt = option(
        1, "Samples of shared negatives per step, each for a part of the batch.", ENTITY_EMBEDDINGS
    )
    self_negative: bool = option(
        False, "Add the query's own entity as a negative.", LINK_PREDICTION
    )
    answers_compete: bool = option(
        False, "In a softmax loss, a query's other true answers may be negatives.", LINK_PREDICTION
    )
    adv_temp: NonNegativeFloat = option(
        1.0, "The adversarial weights are softmax(adv_temp * score).", LINK_PREDICTION
    )
    smoothing: Annotated[float, Field(ge=0, lt=1)] = option(
        0.1, "Label smoothing of all_bce.", LINK_PREDICTION
    )
    regularization: NonNegativeFloat = option(
        0.0, "Weight of the mean square of entity states and relation embeddings.", LINK_PREDICTION
    )
    n3: NonNegativeFloat = option(
        0.0, "Weight of the N3 penalty on a triple's states and relation.", ENTITY_EMBEDDINGS
    )
    relation_loss: NonNegativeFloat = option(
        0.0, "Weight of a softmax loss that predicts a triple's relation.", ENTITY_EMBEDDINGS
    )
    message_graph: MessageGraph = option(
        "without_batch", "The edges that carry messages in a training step.", LINK_PREDICTION
    )
    rm_rate: Annotated[float, Field(ge=0, le=1)] = option(
        1.0, "Fraction of the batch whose edges a without_ graph removes.", LINK_PREDICTION
    )

    @model_validator(mode="after")
    def _check_message_graph(self) -> Self:
        if self.message_graph == "half_batch" and self.loss_name.startswith("all_"):
            raise ValueError(
                f"message_graph half_batch encodes only a batch's entities, and {self.loss_name} "
                "needs all entities; change one of the two"
            )
        return self


class TrainerOptions(Section):
    """The optimizer, its schedule, the initial weights, and when training ends."""

    optimizer: Literal["adam", "soap"] = option(
        "adam", "soap preconditions small weight matrices: slower steps, but fewer are needed."
    )
    lr: Annotated[float, Field(gt=0)] = option(0.005, "The initial learning rate.")
    layer_lr_scale: NonNegativeFloat = option(1.0, "The layers' learning rate, relative to lr.")
    lr_schedule: Literal["linear", "step", "constant"] = option(
        "linear", "Linear decay to 0, a drop to a tenth after half the epochs, or no decay."
    )
    warmup_epoch: NonNegativeFloat = option(0.0, "Epochs of linear learning-rate warm-up.")
    weight_decay: NonNegativeFloat = option(0.0, "L2 weight decay, on all but the gate.")
    layer_weight_decay: NonNegativeFloat | None = option(
        None, "The layers' weight decay, if not weight_decay.", NODE_CLASSIFICATION
    )
    train_bs: PositiveInt = option(
        64,
        "Queries per step on each device; the default also depends on the graph's size.",
        LINK_PREDICTION,
    )
    max_epochs: PositiveInt | None = option(
        None, "Passes over the triples, in both directions; by default more on a smaller graph."
    )
    max_steps: Annotated[int, Field(ge=-1)] = option(-1, "Maximum steps; -1 for no limit.")
    max_time: timedelta | None = option(None, "Maximum training time, as DD:HH:MM:SS.")
    check_per_epoch: PositiveInt | None = option(
        None, "Epochs between validations; by default about a tenth of max_epochs."
    )
    early_stop_patience: PositiveInt = option(
        5, "Stop after this many validations without improvement."
    )
    seed: Seed = option(321, "Random seed of the initial weights and of training.")
    precision: Literal["32", "bf16"] = option(
        "32",
        "bf16 rounds the factors of large matrix products in training. Lightning's names, "
        "16-mixed included, are accepted.",
        LINK_PREDICTION,
        # bfloat16 has float32's range, so it needs no loss scaling.
        aliases={"32-true": "32", "bf16-mixed": "bf16", "16": "bf16", "16-mixed": "bf16"},
    )
    initial_vectors: str | None = option(
        None, "A table of names and initial entity embeddings.", ENTITY_EMBEDDINGS
    )
    checkpoint_dir: str | None = option(
        None, "Start from the weights of a run directory, or of a NeuralKG checkpoint file."
    )
    test_only: bool = option(False, "Evaluate checkpoint_dir without training.")

    @field_validator("max_time", mode="before")
    @classmethod
    def _parse_duration(cls, value: Any) -> Any:
        if value is None or isinstance(value, timedelta):
            return value
        parts = str(value).split(":")
        if len(parts) != 4 or not all(part.isdecimal() for part in parts):
            raise ValueError("expected DD:HH:MM:SS, such as 00:01:30:00 for 90 minutes")
        days, hours, minutes, seconds = map(int, parts)
        return timedelta(days=days, hours=hours, minutes=minutes, seconds=seconds)

    @field_serializer("max_time")
    def _format_duration(self, value: timedelta | None) -> str | None:
        if value is None:
            return None
        minutes, seconds = divmod(value.seconds, 60)
        return ":".join(f"{part:02}" for part in (value.days, *divmod(minutes, 60), seconds))

    @model_validator(mode="after")
    def _check_test_only(self) -> Self:
        if self.test_only and not self.checkpoint_dir:
            raise ValueError(
                "test_only needs checkpoint_dir: a run directory or a NeuralKG checkpoint"
            )
        return self


class EvaluationOptions(Section):
    """Ranking of the validation and test triples."""

    eval_bs: PositiveInt = option(256, "Maximum queries scored at once.", LINK_PREDICTION)
    calc_hits: list[PositiveInt] = option([1, 3, 10], "The k of each Hits@k.", LINK_PREDICTION)
    limit_val_batches: int | float = option(
        1.0,
        "Validate on a sample: a fraction (0.25), or a number of batches of eval_bs triples (4).",
        LINK_PREDICTION,
    )
    limit_test_batches: int | float = option(1.0, "The same for the test split.", LINK_PREDICTION)

    @field_validator("limit_val_batches", "limit_test_batches")
    @classmethod
    def _check_limit(cls, value: int | float) -> int | float:
        if value <= 0 or (isinstance(value, float) and value > 1):
            raise ValueError("expected a fraction in (0, 1.0], or a whole number of batches")
        return value


class RuntimeOptions(Section):
    """Hardware, the run's files and logging."""

    engine: Literal["native", "neuralkg"] = option(
        "native", "Train with our kernels, or with NeuralKG's layers and samplers."
    )
    accelerator: Literal["auto", "cpu", "gpu"] = option(
        "auto", "The device type; auto selects a CUDA GPU if there is one.", aliases={"cuda": "gpu"}
    )
    backend: Backend = option(
        "auto", "The kernels; auto is Numba on a CPU, and Triton on a GPU that passes its check."
    )
    devices: int | tuple[int, ...] = option(
        1,
        "Processes per machine, each with a GPU or part of the CPU; -1 or auto for all GPUs; "
        "or GPU indices, such as [1] or 0,2.",
    )
    num_nodes: PositiveInt = option(1, "Number of machines, when started by torchrun.")
    output_dir: str | None = option(None, "The run directory; by default a new one in output/.")
    entity_table: str | None = option(
        None, "A table of ids, labels and types, to store with the run.", LINK_PREDICTION
    )
    resume: bool = option(False, "Resume the run in output_dir.")
    checkpoint_seconds: NonNegativeFloat = option(60, "Maximum seconds between two checkpoints.")
    use_wandb: bool = option(False, "Log to Weights & Biases. A W&B agent turns this on.")

    @field_validator("devices", mode="before")
    @classmethod
    def _parse_devices(cls, value: Any) -> int | tuple[int, ...]:
        text = "".join(str(value).lower().split())
        if text in ("-1", "auto"):
            return ALL_DEVICES
        if text.isdecimal() and int(text) > 0:
            return int(text)
        parts = text.strip("[]()").removesuffix(",").split(",")
        indices = tuple(int(part) for part in parts if part.isdecimal())
        if text.isdecimal() or len(set(indices)) < len(parts):
            raise ValueError(
                "expected a positive count, -1, auto, or distinct GPU indices such as [0] or 0,2"
            )
        return indices

    @field_serializer("devices")
    def _format_devices(self, value: int | tuple[int, ...]) -> int | list[int]:
        return value if isinstance(value, int) else list(value)

    @property
    def local_process_count(self) -> int:
        """The number of training processes on each machine; 1 until `ALL_DEVICES` is resolved."""
        return max(1, self.devices) if isinstance(self.devices, int) else len(self.devices)

    @property
    def process_count(self) -> int:
        """The number of training processes on all machines."""
        return self.local_process_count * self.num_nodes


class ModelSelection(Section):
    """The option that selects a class from the model registry."""

    model_name: str = option(DEFAULT_MODEL, "The model, which implies the task.")


# The sections whose class does not depend on the model, by their attribute in `Config`.
SHARED_SECTIONS: dict[str, type[Section]] = {
    "data": DataOptions,
    "loss": LossOptions,
    "trainer": TrainerOptions,
    "evaluation": EvaluationOptions,
    "runtime": RuntimeOptions,
}


@dataclasses.dataclass(frozen=True)
class Config:
    """A run's resolved options. One that the model does not read always has its default value.

    Attributes:
        model: An instance of the model class's `Options`.
        decoder: An instance of the decoder class's `Options`; empty if there is no such decoder.
        option_names: The options that the model reads, and that a run therefore stores.
    """

    model_name: str
    task: str
    data: DataOptions
    model: ModelOptions
    decoder: Section
    loss: LossOptions
    trainer: TrainerOptions
    evaluation: EvaluationOptions
    runtime: RuntimeOptions
    option_names: frozenset[str]

    @property
    def classifies_nodes(self) -> bool:
        """Whether the task is node classification."""
        return self.task == NODE_CLASSIFICATION

    @property
    def metric(self) -> str:
        """The validation metric that selects the best weights."""
        return "Eval|accuracy" if self.classifies_nodes else "Eval|mrr"

    def as_options(self) -> dict[str, Any]:
        """Return the options that the model reads, flat, as a YAML file would give them."""
        options = {"model_name": self.model_name}
        for section in self._get_sections().values():
            options |= section.model_dump(include=set(self.option_names))
        return options

    def replace(self, **options: Any) -> "Config":
        """Return a copy with other values for the given flat options, validated by section.

        Raises:
            UserError: If a value is invalid.
        """
        options = {key: value for key, value in options.items() if key in self.option_names}
        changed: dict[str, Any] = {
            name: section.from_options(section.model_dump() | options)
            for name, section in self._get_sections().items()
            if options.keys() & type(section).model_fields.keys()
        }
        return dataclasses.replace(self, **changed)

    def _get_sections(self) -> dict[str, Section]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Section)}
