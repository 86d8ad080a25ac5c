"""What sentence-transformers does around an encoder, by the files that it keeps beside the checkpoint."""

from dataclasses import dataclass, replace

from catlass_ep._base.errors import InputError, check_choice
from catlass_ep._base.files import read_json, read_json_list
from catlass_ep.export._checkpoint.base import Checkpoint
from catlass_ep.export._checkpoint.locations import Location
from catlass_ep.export._checkpoint.sentence_modules import (
    Dense,
    Pooling,
    VectorStep,
    activation_of,
    read_pooling,
    read_vector_steps,
)
from catlass_ep.export._families.encoders import EncoderConfig
from catlass_ep.export._families.fields import ConfigFields

_MEAN = Pooling(("mean",), includes_prompt=True)
_MODEL_SETTINGS = "config_sentence_transformers.json"
# The first of these files that has any content counts.
_TRANSFORMER_SETTINGS = [
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
_LOADING_ARGUMENTS = (
    *("model_args", "tokenizer_args", "config_args"),
    *("model_kwargs", "processor_kwargs", "config_kwargs"),
)
_NOT_IMPLEMENTED = (
    *("processing_kwargs", "tokenizer_name_or_path"),
    *("query_length", "document_length", "query_expansion"),
)


@dataclass(frozen=True)
class SentenceSettings:
    """The defaults are what that library does with a model that has none of its files."""

    pooling: Pooling = _MEAN
    steps: tuple[VectorStep, ...] = ()  # after the pooling
    dimensions: int = 0  # so many of an embedding's first numbers are kept, or all with 0
    score_activation: str = "sigmoid"  # after the checkpoint's own head
    longest: int = 0  # in tokens, or 0
    prompts: tuple[tuple[str, str], ...] = ()  # each with its name
    default_prompt: str = ""
    lower_case: bool = False

    @property
    def ends_in_scores(self) -> bool:
        return any(isinstance(step, Dense) and step.gives_scores for step in self.steps)

    @property
    def skips_prompt(self) -> bool:
        """Whether the pooling has any tokens to leave out."""
        return not self.pooling.includes_prompt and any(text for _, text in self.prompts)


def sentence_settings(checkpoint: Checkpoint, config: EncoderConfig) -> SentenceSettings:
    location = checkpoint.location()
    if location is None or not (listing := location.find("modules.json")):
        if location:
            location.check_absent("modules.json")
        return _without_modules(checkpoint, config)
    model = _first_with_content(location, [_MODEL_SETTINGS])
    kind = model.choice("model_type", ("SentenceTransformer", "CrossEncoder"), "SentenceTransformer")
    if config.scores_pairs and kind != "CrossEncoder":
        # CrossEncoder, the class that can use this checkpoint's head, passes over the other class's modules.
        return _without_modules(checkpoint, config)
    modules = [_class_and_folder(ConfigFields(str(listing), entry)) for entry in read_json_list(listing)]
    _check_order(str(listing), modules, config)
    settings = _with_prompts(_transformer_settings(location, config), model, kind)
    if config.scores_pairs:
        return replace(settings, score_activation=_score_activation(checkpoint, model))
    pooling = read_pooling(location, modules[1][1])
    steps = read_vector_steps(location, modules[2:], len(pooling.modes) * config.hidden)
    settings = replace(settings, pooling=pooling, steps=tuple(steps))
    if kind == "CrossEncoder":
        return replace(settings, steps=_scoring_steps(checkpoint, model, steps))
    if settings.ends_in_scores:
        raise InputError(f"{listing} has a Dense module that gives scores, but the model is no CrossEncoder")
    return replace(settings, dimensions=model.count_or_zero("truncate_dim"))


def _without_modules(checkpoint: Checkpoint, config: EncoderConfig) -> SentenceSettings:
    if not config.scores_pairs:
        return SentenceSettings()
    return SentenceSettings(score_activation=_score_activation(checkpoint, ConfigFields("", {})))


def _first_with_content(location: Location, files: list[str]) -> ConfigFields:
    for file in files:
        if (path := location.find(file)) is None:
            location.check_absent(file)
        elif content := read_json(path):
            return ConfigFields(str(path), content)
    return ConfigFields(location.name, {})


def _class_and_folder(module: ConfigFields) -> tuple[str, str]:
    class_path = module.get("type", str)
    if not class_path.startswith("sentence_transformers."):
        raise InputError(f"{module.where} names the class {class_path}, but a model's own code is never run")
    return class_path.rpartition(".")[2], module.get("path", str)


def _check_order(where: str, modules: list[tuple[str, str]], config: EncoderConfig) -> None:
    kinds = [kind for kind, _ in modules]
    if config.scores_pairs and kinds != ["Transformer"]:
        raise InputError(f"{where} has the modules {kinds}, but none can follow a head that gives scores")
    if not config.scores_pairs and kinds[:2] != ["Transformer", "Pooling"]:
        raise InputError(f"{where} has the modules {kinds}, but must start with Transformer and Pooling")
    if (folder := modules[0][1]) not in ("", "."):
        raise InputError(
            f"{where} has the Transformer in the folder {folder!r}, but it must be the model's own files; "
            "load and save the model with a newer sentence-transformers"
        )


def _transformer_settings(location: Location, config: EncoderConfig) -> SentenceSettings:
    fields = _first_with_content(location, _TRANSFORMER_SETTINGS)
    output = "logits" if config.scores_pairs else "last_hidden_state"
    required = {
        "transformer_task": "sequence-classification" if config.scores_pairs else "feature-extraction",
        "modality_config": {"text": {"method": "forward", "method_output_name": output}},
        "module_output_name": "scores" if config.scores_pairs else "token_embeddings",
        **dict.fromkeys(_NOT_IMPLEMENTED),
    }
    known = {"max_seq_length", "do_lower_case", "unpad_inputs", "backend", *_LOADING_ARGUMENTS, *required}
    fields.refuse_others(known)
    fields.require(required)
    for key in _LOADING_ARGUMENTS:
        arguments = ConfigFields(f"{key} in {fields.where}", fields.get(key, dict, {}))
        # The library drops this one argument as it loads the file.
        arguments.refuse_others({"trust_remote_code"})
    return SentenceSettings(
        longest=fields.count_or_zero("max_seq_length"), lower_case=fields.flag("do_lower_case")
    )


def _with_prompts(settings: SentenceSettings, model: ConfigFields, kind: str) -> SentenceSettings:
    # An embedding model always has these two, if only as empty texts.
    prompts = dict.fromkeys(["query", "document"] if kind == "SentenceTransformer" else [], "")
    prompts |= {name: model.section("prompts").get(name, str, "") for name in model.get("prompts", dict, {})}
    default = ""
    if name := model.get("default_prompt_name", str, ""):
        default = prompts[check_choice(f"default_prompt_name in {model.where}", name, prompts)]
    return replace(settings, prompts=tuple(prompts.items()), default_prompt=default)


def _score_activation(checkpoint: Checkpoint, model: ConfigFields) -> str:
    """Three versions of the library name it in three places."""
    config = ConfigFields(f"the config of {checkpoint.name}", checkpoint.config)
    class_path = (
        model.get("activation_fn", str, "")
        or config.section("sentence_transformers").get("activation_fn", str, "")
        or config.get("sbert_ce_default_activation_function", str, "torch.nn.Sigmoid")
    )
    return activation_of(f"the activation of the scores of {checkpoint.name}", class_path)


def _scoring_steps(
    checkpoint: Checkpoint, model: ConfigFields, steps: list[VectorStep]
) -> tuple[VectorStep, ...]:
    """For a reranker whose head is made of modules. The last one takes on the score's activation."""
    scoring = [step for step in steps if isinstance(step, Dense) and step.gives_scores]
    if len(scoring) != 1 or (last := scoring[0]) is not steps[-1] or len(last.weight) != 1:
        raise InputError(f"the modules of {checkpoint.name} must end in a Dense layer that gives one score")
    if (activation := _score_activation(checkpoint, model)) == "none":
        return tuple(steps)
    if last.activation != "none" or last.has_residual:
        raise InputError(
            f"the last Dense layer of {checkpoint.name} has an activation or a residual, which is not "
            f"implemented together with the score's {activation}"
        )
    return (*steps[:-1], replace(last, activation=activation))
